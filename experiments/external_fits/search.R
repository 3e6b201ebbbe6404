# The independent search. It shares no code with convlab or with its R adapters.
#
# A reference is a list of a deviance `objective`, the fit's `estimate`, a neutral `default` start,
# and optionally a `gradient` and the bounds `lower` and `upper`.

BARRIER_POINT_COUNT <- 40

# The REML criterion with the residual variance profiled out. `build_covariance(x, rows)` gives the
# relative covariance of one group, and `is_constant` says that it is the same for all groups.
build_reml_deviance <- function(data, build_covariance, is_constant = FALSE) {
  columns <- cbind(model.matrix(~ x + arm, data), data$y)
  groups <- split(seq_len(nrow(data)), data$g)
  last <- ncol(columns)
  df <- nrow(data) - last + 1
  if (is_constant) groups <- list(seq_len(nrow(data)))
  function(x) {
    products <- 0
    log_determinant <- 0
    for (rows in groups) {
      factor <- chol(build_covariance(x, rows))
      whitened <- backsolve(factor, matrix(columns[rows, ], nrow(factor)), transpose = TRUE)
      products <- products + crossprod(matrix(whitened, ncol = last))
      log_determinant <- log_determinant + 2 * sum(log(diag(factor))) * length(rows) / nrow(factor)
    }
    pivots <- diag(chol(products))^2
    log_determinant + sum(log(pivots[-last])) + df * (1 + log(2 * pi * pivots[last] / df))
  }
}

# The Laplace deviance for a random intercept whose SD is x[1]. `expand(x, effects)` gives each
# row's log-likelihood, and its first and negative second derivative in the linear predictor.
build_laplace_deviance <- function(group, expand) function(x) {
  sum_groups <- function(values) colSums(matrix(values, ncol = nlevels(group)))
  modes <- numeric(nlevels(group))
  for (iteration in 1:100) {
    terms <- expand(x, x[1] * modes[group])
    curvature <- 1 + x[1]^2 * sum_groups(terms$weight)
    step <- (x[1] * sum_groups(terms$score) - modes) / curvature
    if (max(abs(step)) < 1e-10) break
    modes <- modes + step / pmax(1, abs(x[1] * step))
  }
  sum(modes^2 + log(curvature)) - 2 * sum(terms$value)
}

# Minimize from the estimate, from the default start and from a random one. Returns the deviance at
# the estimate, the decrease, and the highest rise on the straight line to the lowest point.
search_reference <- function(reference) {
  objective <- function(x) {
    value <- tryCatch(as.double(reference$objective(x)), error = function(error) Inf)
    if (is.finite(value)) value else Inf
  }
  lower <- reference$lower %||% -Inf
  upper <- reference$upper %||% Inf
  estimate <- unname(reference$estimate)
  random <- reference$default + rnorm(length(estimate), 0, 0.5)
  best <- list(par = estimate, objective = objective(estimate))
  deviance <- best$objective
  for (start in list(estimate, reference$default, pmin(pmax(random, lower + 0.1), upper - 0.1))) {
    result <- tryCatch(nlminb(unname(start), objective, reference$gradient, lower = lower,
                              upper = upper), error = function(error) best)
    if (result$objective < best$objective) best <- result
  }
  compute_barrier <- function() {
    fractions <- seq_len(BARRIER_POINT_COUNT) / BARRIER_POINT_COUNT
    max(vapply(fractions, function(t) objective(estimate + t * (best$par - estimate)), 0)) - deviance
  }
  list(deviance = deviance, gap = deviance - best$objective, compute_barrier = compute_barrier)
}
