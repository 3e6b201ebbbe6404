# A convergence check for fits by lme4's lmer and glmer. It needs only R and lme4.
# Part of convlab, under the MIT license.
#
# `distance` estimates how many standard errors the fit is from the nearest local optimum. It is
# the Newton decrement sqrt(g' H^-1 g / 2), where g and H are the deviance's gradient and Hessian.
# Where H is not positive definite, as at a wrongly singular fit, the decrease in the deviance is
# measured by a line search. The result is list(converged, distance).
check_newton_decrement <- function(fit, tolerance = 0.01) {
  is_unstructured <- vapply(attr(fit, "reCovs"), inherits, NA, "Covariance.us")
  if (!inherits(fit, c("lmerMod", "glmerMod")) || !all(is_unstructured)) {
    stop("`fit` must be an lmer or glmer fit whose random terms use only `|` or `||`.")
  }
  stopifnot(is.numeric(tolerance), length(tolerance) == 1, tolerance > 0)
  theta <- lme4::getME(fit, "theta") + 0
  beta <- if (lme4::isGLMM(fit) && fit@devcomp$dims[["nAGQ"]] > 0) fit@beta + 0
  deviance_function <- lme4::getME(fit, "devfun")
  on.exit(try(deviance_function(c(theta, beta)), silent = TRUE)) # Restore state shared with `fit`.
  # With its default tolerance, glmer's inner iteration makes the deviance discontinuous.
  if (lme4::isGLMM(fit)) environment(deviance_function)$tolPwrss <- 1e-12

  # Perturb each covariance factor along its principal axes, with the term's columns whitened.
  # These coordinates have no bounds, no units, and no redundancy at a singular fit.
  factors <- lme4::getME(fit, "Tlist")
  column_terms <- rep(seq_along(factors), vapply(factors, nrow, 0))
  parameter_terms <- rep(seq_along(factors), choose(vapply(factors, nrow, 0) + 1, 2))
  columns <- vapply(lme4::getME(fit, "Ztlist"), Matrix::colSums, numeric(nrow(fit@frame)))
  bases <- lapply(seq_along(factors), function(term) {
    moments <- crossprod(columns[, column_terms == term]) / nrow(columns)
    whitening <- chol(moments + diag(1e-14 * diag(moments) + 1e-100, nrow(moments)))
    axes <- svd(whitening %*% factors[[term]])
    list(axes = backsolve(whitening, axes$u), scales = diag(axes$d, length(axes$d)))
  })
  beta_root <- lme4::getME(fit, "RX")
  evaluate <- function(step) {
    parameters <- unlist(lapply(seq_along(bases), function(term) {
      scales <- bases[[term]]$scales
      is_lower <- lower.tri(scales, diag = TRUE)
      scales[is_lower] <- scales[is_lower] + step[which(parameter_terms == term)]
      t(qr.R(qr(t(bases[[term]]$axes %*% scales), tol = 0)))[is_lower]
    }))
    if (length(beta)) {
      parameters <- c(parameters, beta + backsolve(beta_root, step[-seq_along(theta)]))
    }
    value <- tryCatch(deviance_function(parameters), error = function(error) Inf)
    if (is.finite(value)) value else Inf
  }

  # Scale each step until its second difference is near `target`. The step is then about 0.01
  # standard errors, or longer where a large deviance has more rounding error.
  count <- length(theta) + length(beta)
  steps <- diag(rep(c(0.003, 0.01), c(length(theta), length(beta))), count)
  center <- evaluate(numeric(count))
  target <- 3e-4 + 1e-9 * abs(center)
  forward <- backward <- numeric(count)
  for (i in seq_len(count)) {
    for (attempt in 1:8) {
      forward[i] <- evaluate(steps[, i]) - center
      backward[i] <- evaluate(-steps[, i]) - center
      scale <- sqrt(target / abs(forward[i] + backward[i]))
      if (attempt == 8 || !isTRUE(abs(log(scale)) > log(2.5))) break
      steps[i, i] <- steps[i, i] * min(max(scale, 0.05), 10)
    }
  }
  hessian <- diag(forward + backward, count)
  for (i in seq_len(count)) {
    for (j in seq_len(i - 1)) {
      both <- evaluate(steps[, i] + steps[, j]) + evaluate(-steps[, i] - steps[, j]) - 2 * center
      hessian[i, j] <- hessian[j, i] <- (both - hessian[i, i] - hessian[j, j]) / 2
    }
  }
  if (!all(is.finite(hessian))) return(list(converged = FALSE, distance = Inf))

  # An eigenvalue below 1% of `target` is negative or unreliable, so search along its eigenvector.
  spectrum <- eigen(hessian, symmetric = TRUE)
  slopes <- crossprod(spectrum$vectors, (forward - backward) / 2)
  decreases <- vapply(seq_len(count), function(i) {
    if (spectrum$values[i] > target / 100) return(slopes[i]^2 / (2 * spectrum$values[i]))
    direction <- steps %*% spectrum$vectors[, i]
    max(0, center - vapply(c(-1, 1) %o% 3^(0:6), function(size) evaluate(size * direction), 0))
  }, 0)
  distance <- sqrt(sum(decreases))
  list(converged = distance <= tolerance, distance = distance)
}
environment(check_newton_decrement) <- baseenv() # A user's own `t` or `diag` must not be called.
