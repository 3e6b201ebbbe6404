"""A trimmed numba compiler pipeline for kernels that allocate nothing.

It omits the passes that such kernels do not need, substitutes `contiguous_indexing`, counts no
references, and runs LLVM's optimizer once for each entry point. That about halves both the compile
time and the run time of sparse factorizations. It uses numba's internals, so `jit` imports it only
for tested versions. Everything here applies only to convlab's own functions and types.
"""

import gc
from functools import cached_property
from typing import Any, ClassVar

from numba import types
from numba.core import ir, typed_passes, untyped_passes
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import CompilerBase
from numba.core.compiler_machinery import FunctionPass, PassManager, register_pass
from numba.core.registry import CPUDispatcher
from numba.extending import intrinsic, models, register_model, typeof_impl

from convlab.linalg import contiguous_indexing

_SUBROUTINES: dict[Any, Any] = {}
"""numba's compiled library routines for this pipeline. They lack reference counting, so they are
kept out of the cache that other code shares."""


class _CompactCompiler(CompilerBase):
    """Optimizes for size: loops are neither unrolled nor vectorized, which compiles fastest."""

    llvm_attribute: ClassVar[str] = "optsize"

    def define_pipelines(self) -> list[Any]:
        manager = PassManager("nopython")
        for compiler_pass in (
            untyped_passes.TranslateByteCode,
            untyped_passes.FixupArgs,
            untyped_passes.IRProcessing,
            untyped_passes.DeadBranchPrune,
            untyped_passes.GenericRewrites,
            _RewriteKernel,
            typed_passes.NopythonTypeInference,
            typed_passes.IRLegalization,
            typed_passes.AnnotateTypes,
            _LowerKernel,
            typed_passes.NoPythonBackend,
        ):
            manager.add_pass(compiler_pass)
        manager.finalize()
        return [manager]

    def compile_extra(self, func: Any) -> Any:
        # Compilation creates millions of objects and few cycles, so garbage collection is paused.
        # numba's compiler lock is held, so no other code is compiled in the meantime.
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return super().compile_extra(func)
        finally:
            if was_enabled:
                gc.enable()


class _VectorizingCompiler(_CompactCompiler):
    """Optimizes for speed, and forbids inlining so that all callers share one copy of the loops."""

    llvm_attribute = "noinline"


@register_pass(mutates_CFG=False, analysis_only=False)
class _RewriteKernel(FunctionPass):
    """Substitutes `contiguous_indexing`, and adds the compiler's LLVM function attribute."""

    _name = "convlab_linalg_rewrite"

    def __init__(self) -> None:
        FunctionPass.__init__(self)

    def run_pass(self, state: Any) -> bool:
        blocks = state.func_ir.blocks
        for block in blocks.values():
            block.body = [new for old in block.body for new in _rewrite_indexing(block.scope, old)]
        entry = blocks[min(blocks)]
        attribute = entry.scope.make_temp(entry.loc)
        entry.body[-1:-1] = [
            ir.Assign(ir.Const(state.pipeline.llvm_attribute, entry.loc), attribute, entry.loc),
            *_build_call(entry.scope, entry.loc, _add_function_attribute, [attribute]),
        ]
        # Type inference lets a function return a view only if reference counting is enabled.
        state.targetctx = state.targetctx.subtarget(enable_nrt=True)
        return True


def _rewrite_indexing(scope: Any, statement: Any) -> list[Any]:
    """Return the IR statements that replace `statement`."""
    value = getattr(statement, "value", None)
    if isinstance(statement, ir.SetItem):
        operands = [statement.target, statement.index, value]
        return _build_call(scope, statement.loc, contiguous_indexing.set_item, operands)
    if isinstance(value, ir.Expr) and value.op == "getitem":
        function, operands = contiguous_indexing.get_item, [value.value, value.index]
        return _build_call(scope, statement.loc, function, operands, statement.target)
    if isinstance(value, ir.Global) and value.value is len:
        value.name, value.value = "get_length", contiguous_indexing.get_length
    return [statement]


def _build_call(
    scope: Any, location: Any, function: Any, operands: Any, target: Any = None
) -> list[Any]:
    """Return the IR statements for `target` = `function`(*`operands`)."""
    callee, target = scope.make_temp(location), target or scope.make_temp(location)
    return [
        ir.Assign(ir.Global(function.__name__, function, location), callee, location),
        ir.Assign(ir.Expr.call(callee, operands, (), location), target, location),
    ]


@intrinsic(prefer_literal=True)
def _add_function_attribute(typing_context: Any, attribute: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.function.attributes.add(attribute.literal_value)

    return types.none(attribute), generate_code


class _EntryLibrary(JITCodeLibrary):
    """Skips the optimization of single functions, as the linked module is optimized as a whole."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout


class _InternalLibrary(JITCodeLibrary):
    """Generates no machine code: its IR is optimized and compiled as part of each caller."""

    @property
    def codegen(self) -> Any:
        return self  # so that numba calls the `set_env` below

    def set_env(self, *_: Any) -> None:
        pass

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@register_pass(mutates_CFG=True, analysis_only=False)
class _LowerKernel(typed_passes.NativeLowering):
    """Lowers to LLVM IR without reference counting, into one of the two libraries above."""

    _name = "convlab_linalg_lowering"

    def run_pass(self, state: Any) -> bool:
        state.targetctx = state.targetctx.subtarget(
            enable_nrt=False, cached_internal_func=_SUBROUTINES
        )
        library_class = _InternalLibrary if state.flags.no_cpython_wrapper else _EntryLibrary
        state.library = library_class(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        return super().run_pass(state)


class _StructType(types.NamedTuple):
    """The numba type of the classes given to `register_struct`."""


@register_model(_StructType)
class _StructModel(models.TupleModel):
    """Passes a tuple as one LLVM value. By default, every field of every array is an argument."""

    def get_argument_type(self) -> Any:
        return self.get_value_type()

    def as_argument(self, builder: Any, value: Any) -> Any:
        return value

    from_argument = as_argument


def register_struct(tuple_class: type) -> None:
    """Make compiled functions pass instances of the NamedTuple `tuple_class` as one value."""

    @typeof_impl.register(tuple_class)
    def infer_type(value: Any, context: Any) -> Any:
        return _StructType([typeof_impl(field, context) for field in value], tuple_class)


class InternalDispatcher(CPUDispatcher):
    """A function that only compiled code calls, and that is cached as part of its callers."""

    def __init__(self, function: Any, options: dict[str, Any], vectorize: bool = False) -> None:
        options = {**options, "nopython": True, "_nrt": False, "no_cpython_wrapper": True}
        compiler = _VectorizingCompiler if vectorize else _CompactCompiler
        super().__init__(function, {}, options, compiler)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"{self.py_func.__name__} can be called only from compiled code.")

    def get_call_template(self, args: Any, kws: Any) -> Any:
        """Compile one specialization for all constant arguments, not one for each value."""
        return super().get_call_template(tuple(map(types.unliteral, args)), kws)


class EntryDispatcher(CPUDispatcher):
    """A function that Python calls."""

    def __init__(self, function: Any, options: dict[str, Any]) -> None:
        self._options = options
        options = {**options, "nopython": True, "_nrt": False, "nogil": True}
        super().__init__(function, {}, options, _CompactCompiler)

    @cached_property
    def _internal_dispatcher(self) -> InternalDispatcher:
        return InternalDispatcher(self.py_func, self._options)

    @property
    def _numba_type_(self) -> Any:
        """Direct compiled callers to a specialization that needs no Python wrapper."""
        return types.Dispatcher(self._internal_dispatcher)
