# Usage: Rscript fit.R JOBS.json FITS.json
# Fits each job with lme4 and glmmTMB at their defaults, except that Gaussian models use REML in both.

build_family <- function(job) {
  switch(job$family,
    gamma = Gamma(job$link),
    negative_binomial = glmmTMB::nbinom2(job$link),
    get(job$family)(job$link)
  )
}

collect_estimates <- function(fixed_effects, covariances, dispersion) {
  stopifnot(length(fixed_effects) == 3, is.finite(c(fixed_effects, unlist(covariances), dispersion)))
  list(
    fixed_effects = unname(fixed_effects),
    covariances = lapply(covariances, function(block) matrix(c(block), nrow(block))),
    dispersion = dispersion
  )
}

fit_lme4 <- function(job, formula, data) {
  fit <- switch(job$family,
    gaussian = lme4::lmer(formula, data),
    negative_binomial = lme4::glmer.nb(formula, data),
    lme4::glmer(formula, data, build_family(job))
  )
  is_negative_binomial <- job$family == "negative_binomial"
  dispersion <- if (is_negative_binomial) 1 / lme4::getME(fit, "glmer.nb.theta") else sigma(fit)^2
  collect_estimates(lme4::fixef(fit), lme4::VarCorr(fit), dispersion)
}

fit_glmmtmb <- function(job, formula, data) {
  fit <- glmmTMB::glmmTMB(formula, data, build_family(job), REML = job$family == "gaussian")
  dispersion <- if (job$family == "negative_binomial") 1 / sigma(fit) else sigma(fit)^2
  collect_estimates(glmmTMB::fixef(fit)$cond, glmmTMB::VarCorr(fit)$cond, dispersion)
}

# Returns the estimates, unless there was an error, and the text of all warnings and errors.
record_fit <- function(fit_model, job) {
  result <- list()
  messages <- character()
  record_condition <- function(condition) {
    messages <<- union(messages, conditionMessage(condition))
    tryInvokeRestart("muffleWarning")
    NULL
  }
  data <- as.data.frame(lapply(job$data, unlist))
  times <- system.time(gcFirst = FALSE, result$estimates <- tryCatch(
    withCallingHandlers(
      suppressMessages(fit_model(job, as.formula(job$formula), data)),
      warning = record_condition
    ),
    error = record_condition
  ))
  c(result, list(messages = I(messages), cpu_seconds = times[["user.self"]] + times[["sys.self"]]))
}

suppressPackageStartupMessages(library(lme4)) # glmer.nb evaluates a call to glmer by name
paths <- commandArgs(trailingOnly = TRUE)
fitters <- list(lme4 = fit_lme4, glmmTMB = fit_glmmtmb)
versions <- sapply(names(fitters), function(name) unname(getNamespaceVersion(name)), simplify = FALSE)
fits <- lapply(jsonlite::read_json(paths[1]), function(job) lapply(fitters, record_fit, job))
jsonlite::write_json(list(versions = versions, fits = fits), paths[2], auto_unbox = TRUE, digits = NA)
