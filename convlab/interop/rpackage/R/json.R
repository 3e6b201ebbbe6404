# JSON output with 17 significant digits. It is written here so that convlab_export() needs no
# package.

quote_string <- function(text) {
  text <- gsub("[[:cntrl:]]", " ", enc2utf8(text))
  paste0('"', gsub('(["\\\\])', "\\\\\\1", text), '"')
}

# Most columns of a model matrix have few distinct values, so each is formatted once.
format_numbers <- function(x) {
  distinct <- unique(x)
  ifelse(is.finite(distinct), sprintf("%.17g", distinct), "null")[match(x, distinct)]
}

# Vectors become arrays, except those of length 1 that are not wrapped in I(). Numbers that are not
# finite become null.
to_json <- function(x) {
  if (is.null(x)) return("null")
  if (!length(x)) return("[]")
  items <- if (is.list(x)) vapply(x, to_json, "")
    else if (is.character(x)) quote_string(x)
    else if (is.logical(x)) ifelse(is.na(x), "null", tolower(x))
    else format_numbers(as.double(x))
  if (is.list(x) && !is.null(names(x))) {
    return(paste0("{", paste0(quote_string(names(x)), ":", items, collapse = ","), "}"))
  }
  if (!is.list(x) && length(x) == 1 && !inherits(x, "AsIs")) return(items)
  paste0("[", paste(items, collapse = ","), "]")
}

split_columns <- function(matrix) lapply(seq_len(ncol(matrix)), function(j) I(matrix[, j]))
