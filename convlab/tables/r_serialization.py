"""Access to the objects in an R data file, which converts only the objects that are requested."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from rdata.conversion import convert_char
from rdata.parser import RObject, RObjectInfo, RObjectType, parse_data
from rdata.parser._parser import BYTECODE_SPECIAL_SET
from rdata.parser._xdr import ParserXDR

from convlab.tables.archives import decompress_by_signature

_WEAK_REFERENCE, _RAW, _PERSISTENT, _PACKAGE, _BASE_NAMESPACE, _UNBOUND = 23, 24, 247, 248, 250, 252
_SKIPPED_TYPES = (_WEAK_REFERENCE, _RAW, _PERSISTENT, _PACKAGE, _BASE_NAMESPACE, _UNBOUND)
"""The type codes of R's serialization format that rdata does not parse. No table needs them."""
_HAS_ATTRIBUTES = 1 << 9
_RECURSION_LIMIT = 100_000
"""The parser recurses for each element of a pairlist, such as each object of a workspace."""


class _SkippingParser(ParserXDR):
    """A parser that reads past `_SKIPPED_TYPES`, which occur in saved functions and models."""

    def parse_R_object(
        self,
        reference_list: list[RObject] | None = None,
        bytecode_rep_list: list[RObject | None] | None = None,
        info_int: int | None = None,
    ) -> RObject:
        references = [] if reference_list is None else reference_list
        if info_int is not None and RObjectType(info_int) in BYTECODE_SPECIAL_SET:
            return super().parse_R_object(references, bytecode_rep_list, info_int)
        # Any other object starts with its own flags, and is independent of enclosing bytecode.
        start = self.file.tell()
        flags = int.from_bytes(self.file.read(4))
        type_code = flags & 0xFF
        if type_code not in _SKIPPED_TYPES:
            self.file.seek(start)
            return super().parse_R_object(references)
        info = RObjectInfo(RObjectType.NILVALUE, False, False, False, 0, 0)
        placeholder = RObject(info, None, None)
        if type_code == _RAW:
            self.parse_string(self.parse_int())
        elif type_code in (_PERSISTENT, _PACKAGE):
            self.parse_int()  # always 0, before a vector of names
            self._parse_vector_value(references)
        if type_code in (_WEAK_REFERENCE, _PERSISTENT, _PACKAGE):
            references.append(placeholder)
        if flags & _HAS_ATTRIBUTES:
            self.parse_R_object(references)
        return placeholder


@dataclass(frozen=True)
class RValue:
    """An R object whose attributes and elements are converted on first access."""

    node: RObject
    encoding: str
    """The encoding of strings that do not declare one."""

    @cached_property
    def attributes(self) -> dict[str, RValue]:
        """The object's attributes by name."""
        is_altrep = self.node.info.type == RObjectType.ALTREP
        attributes = self.node.value[2] if is_altrep else self.node.attributes
        return {} if attributes is None else dict(self._wrap(attributes).iterate_pairlist())

    @cached_property
    def elements(self) -> Any:
        """A masked array of numbers or logicals, a list of strings, or a list of `RValue`s."""
        match self.node.info.type:
            case RObjectType.LGL | RObjectType.INT | RObjectType.REAL:
                return np.ma.asarray(self.node.value)
            case RObjectType.STR:
                return [convert_char(s, default_encoding=self.encoding) for s in self.node.value]
            case RObjectType.VEC:
                return [self._wrap(element) for element in self.node.value]
            case RObjectType.ALTREP:
                return self._expand_altrep()
        raise TypeError(f"the R type {self.node.info.type.name} is not supported")

    def get_attribute(self, name: str) -> Any:
        """Return the elements of attribute `name`, or an empty list if it is absent."""
        return self.attributes[name].elements if name in self.attributes else []

    def iterate_pairlist(self) -> Iterator[tuple[str, RValue]]:
        """Yield the name and value of each element, or nothing if this is not a pairlist."""
        node = self.node
        while node.info.type == RObjectType.LIST:
            yield _get_symbol_name(node.tag) if node.tag else "", self._wrap(node.value[0])
            node = node.value[1]

    def _wrap(self, node: RObject) -> RValue:
        return RValue(node, self.encoding)

    def _expand_altrep(self) -> Any:
        """Return the elements of a vector that R stored in an alternative representation."""
        info, state, _ = self.node.value
        class_name = _get_symbol_name(info.value[0])
        if class_name in ("compact_intseq", "compact_realseq"):
            length, start, step = state.value
            sequence = np.ma.asarray(start + step * np.arange(length))
            return sequence.astype(np.int32) if class_name == "compact_intseq" else sequence
        if class_name == "deferred_string":
            numbers = self._wrap(state.value[0]).elements.astype(float).filled(np.nan)
            return [None if np.isnan(number) else f"{number:.15g}" for number in numbers]
        return self._wrap(state.value[0] if class_name.startswith("wrap_") else state).elements


def parse_r_file(content: bytes, encoding: str) -> RValue:
    """Return the root object of the rds or rda file `content`. An rda file's is a pairlist."""
    content = decompress_by_signature(content)
    body = content.removeprefix(b"RDX2\n").removeprefix(b"RDX3\n")
    previous_limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(previous_limit, _RECURSION_LIMIT))
    try:
        if body.startswith(b"X\n"):  # XDR, the default of save() and saveRDS()
            parser = _SkippingParser(
                memoryview(body)[2:], expand_altrep=False, altrep_constructor_dict={}
            )
            parsed = parser.parse_all()
        else:
            parsed = parse_data(content, expand_altrep=False)
    finally:
        sys.setrecursionlimit(previous_limit)
    return RValue(parsed.object, encoding)


def _get_symbol_name(node: RObject) -> str:
    return (node.referenced_object or node).value.value.decode(errors="replace")
