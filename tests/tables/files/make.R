# Writes the R files for the tests. Run in this directory: Rscript make.R
trial <- data.frame(
  y = c(0.1 + 0.2, 1 / 3, NA, -2.5),
  n = c(1L, NA, 3L, 4L),
  dose = factor(c("low", "high", NA, "none"), levels = c("none", "low", "high")),
  id = c(10, 9, 10, 9),
  site = c("Zürich", "Bern", NA, "Genève"),
  ok = c(TRUE, FALSE, NA, TRUE)
)
trial$scaled <- scale(c(1, 2, 3, NA))
class(trial) <- c("tbl_df", "tbl", "data.frame")
other <- data.frame(y = 1:2, z = 3:4)
note <- "not a table"
saveRDS(trial, "trial.rds")
save(note, other, trial, file = "several.rda")
saveRDS(1:3, "vector.rds")

# Column classes, beside columns and objects that are not convertible.
classes <- data.frame(day = as.Date("2021-03-01") + c(0, 1, NA, 40), countdown = 4:1)
classes$time <- as.POSIXct("2021-03-01 13:00", tz = "Europe/Berlin") + c(0, 86400, NA, 0)
classes$id <- bit64::as.integer64(c(NA, "1200000000000000001", "1200000000000000002", "-1"))
classes$dose <- haven::labelled(c(0, 20, 5, 5), c(none = 0, low = 5, high = 20))
classes$score <- haven::labelled_spss(
  c(1.5, 99, -8, 4), c(refused = 99), na_values = 99, na_range = c(-9, -1)
)
classes$answer <- addNA(factor(c("yes", NA, "no", "yes")))
classes$code <- as.character(c(7L, NA, 8L, 9L))
classes$bytes <- as.raw(1:4)
classes$tags <- list("a", 1:2, NULL, mean)
classes$calendar <- as.POSIXlt(classes$time)
saveRDS(classes, "classes.rds", compress = "xz")
model <- glm(y ~ z, poisson, other)
compiled <- compiler::cmpfun(eval(bquote(function(x) c(x, .(as.raw(1)), .(.BaseNamespaceEnv)))))
inlined <- compiler::cmpfun(eval(bquote(function() .(compiled)(1))))
package <- as.environment("package:stats")
for (index in 1:1500) assign(paste0("scalar", index), index)
rm(trial, other)
save.image("workspace.RData", compress = "bzip2")
repeated <- data.frame(x = 1:2, y = 3:4, x = 5:6, check.names = FALSE)
saveRDS(repeated, "repeated.rds", ascii = TRUE)

durations <- as.difftime(c(0, 3.5, NA, 14), units = "days")
unit_names <- c("secs", "mins", "hours", "days", "weeks")
saveRDS(data.frame(sapply(unit_names, \(unit) `units<-`(durations, unit), simplify = FALSE)), "durations.rds")
