# One measurement of an R package: Rscript peer.R PACKAGE SETUP CALL DIRECTORY.
# SETUP and CALL are R code that uses `data` and `formula`, and only CALL is timed.
# job.py defines the format and the timing.
arguments <- commandArgs(TRUE)
suppressMessages(library(arguments[1], character.only = TRUE))
setwd(arguments[4])
case <- readLines("case.txt")
formula <- as.formula(case[1])
read_column <- function(name, kind) {
  file <- paste0(name, ".column")
  values <- readBin(file, "double", file.size(file) / 8)
  switch(kind, number = values, integer = as.integer(values),
         category = factor(as.integer(values)), text = sprintf("P%08.0f", values))
}
data <- data.frame(Map(read_column, strsplit(case[3], " ")[[1]], strsplit(case[4], " ")[[1]]))
eval(str2expression(arguments[2]))
call <- str2lang(arguments[3])

read_memory_megabytes <- function(field) {
  as.numeric(gsub("\\D", "", grep(field, readLines("/proc/self/status"), value = TRUE))) / 1024
}
get_time <- function() as.numeric(Sys.time())
times <- c()
time_call <- function() {
  start_time <- get_time()
  result <- eval(call, globalenv())
  times <<- c(times, get_time() - start_time)
  result
}

choose_window <- function() if (min(times) < 0.1) 2 else if (length(times) < 3) 1 else 0.3

invisible(gc())
cat("5", file = "/proc/self/clear_refs")
baseline_megabytes <- read_memory_megabytes("VmRSS")
cat("ready\n")
flush(stdout())
start_time <- get_time()
result <- time_call()
peak <- read_memory_megabytes("VmHWM") - baseline_megabytes
while (get_time() - start_time < choose_window()) time_call()
is_fit <- inherits(result, c("merMod", "glmmTMB", "lme", "gls", "mmrm"))
deviance <- if (is_fit) sprintf("%.17g", -2 * as.numeric(logLik(result))) else ""
cat(sprintf('{"seconds": %g, "megabytes": %g, "deviances": [%s]}', min(times), peak, deviance),
    file = "result.json")
