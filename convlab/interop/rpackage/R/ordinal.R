# ordinal's clmm.

# clmm's default leaves errors of over 1e-3 in the deviance, so checks and restarts are tighter. The
# inner line search then fails by rounding, and that noise would corrupt clmm's own Hessian.
DEFAULT_MODE_GRADIENT <- 1e-4
TIGHT_MODE_GRADIENT <- 1e-7

build_clmm_adapter <- function(fit, caller) {
  loadNamespace("ordinal")
  if (is.null(fit[["model"]])) refuse("This clmm fit does not hold its data. Fit it with model = TRUE.")
  parameters <- fit$optRes$par
  coefficient_indices <- seq_along(fit$coefficients)
  names(parameters) <- c(names(fit$coefficients), paste0("ST", seq_len(fit$dims$nSTpar)))
  # One random intercept has its own code, in the log SD. Otherwise the SDs are bounded by 0.
  is_scalar <- is.null(fit[["L"]])
  is_sd <- c(logical(length(coefficient_indices)),
             get_internal("ordinal", "STconstraints")(fit$ST) == 1)
  compute_objective <- get_internal("ordinal", if (!is_scalar) "getNLA"
    else if (fit$nAGQ < 0) "getNGHQ.ssr" else if (fit$nAGQ > 1) "getNAGQ.ssr" else "getNLA.ssr")

  run_from <- function(x, ...) {
    x <- unname(x)
    run_clmm(fit, if (is_scalar) x else list(x[coefficient_indices], x[-coefficient_indices]), ...)
  }
  delayedAssign("state", run_from(parameters, TIGHT_MODE_GRADIENT, doFit = FALSE))
  list(
    package = "ordinal", deviance = -2 * fit$logLik, parameters = parameters,
    lower = ifelse(is_sd & !is_scalar, 0, -Inf), inner_error = 0.01,
    kinds = rep(c("other", "coefficient", if (is_scalar) "log_sd" else "other"),
                unlist(fit$dims[c("nalpha", "nbeta", "nSTpar")])),
    evaluate = function(x) 2 * compute_objective(state, unname(x)),
    report = function() {
      if (is.null(fit$Hessian)) return(NULL)
      variances <- tryCatch(diag(stats::vcov(fit)), error = function(error) NaN * parameters)
      build_table(fit$coefficients, variances[coefficient_indices])
    },
    coefficient_map = select_parameters(coefficient_indices, length(parameters)),
    refit = function(x) {
      restarted <- run_from(x, TIGHT_MODE_GRADIENT, Hess = FALSE)
      if (!is.null(fit$Hessian)) {
        restarted$Hessian <- run_from(restarted$optRes$par, DEFAULT_MODE_GRADIENT, Hess = TRUE)$Hessian
      }
      restarted$call <- fit$call
      restarted
    })
}

# Call clmm on the model frame that `fit` holds.
run_clmm <- function(fit, start, mode_gradient, ...) {
  frame <- fit$model
  X <- stats::model.matrix(fit$terms, frame, fit$contrasts)
  if (!"(Intercept)" %in% colnames(X)) X <- cbind(`(Intercept)` = 1, X)
  frames <- list(
    mf = frame, y = get_internal("ordinal", "getY")(frame), X = X, terms = fit$terms,
    wts = get_internal("ordinal", "getWeights")(frame),
    off = get_internal("ordinal", "getOffsetStd")(frame))
  run <- override_functions("ordinal", "clmm", clmm.frames = function(...) frames)
  control <- list(useMatrix = fit$control$useMatrix, gradTol = mode_gradient, innerCtrl = "noWarn")
  suppressMessages(run(fit$formula, start = start, link = fit$link, threshold = fit$threshold,
                       nAGQ = fit$nAGQ, control = control, ...))
}
