# The data and the twelve models. Each model has a function `fit(data, mode)`, and a function
# `build_reference(fit, data)` for search.R. `mode` is one of:
#
#   default  The package's own settings.
#   early    An iteration limit or a loose tolerance, drawn at random.
#   plateau  A start with the first SD at about 1e-6. gls and mmrm have no such plateau, so they
#            start with a correlation or an SD that is far too large.

GROUP_COUNT <- 20
VISIT_COUNT <- 5

simulate_data <- function() {
  data <- expand.grid(time = seq_len(VISIT_COUNT), g = factor(seq_len(GROUP_COUNT)))
  row_count <- nrow(data)
  data$visit <- factor(data$time)
  data$x <- rnorm(row_count)
  data$arm <- factor(as.integer(data$g) %% 2)
  # Small and zero SDs put many optima on the boundary.
  draw_effects <- function(sds) rnorm(GROUP_COUNT, 0, sample(sds, 1))[data$g]
  eta <- 0.8 + 0.3 * (data$arm == 1) + draw_effects(c(0, 0.2, 0.7, 0.7)) +
    (0.3 + draw_effects(c(0, 0.2, 0.4))) * data$x
  serial <- as.vector(replicate(GROUP_COUNT, arima.sim(list(ar = 0.6), VISIT_COUNT)))
  data$y <- eta + sample(c(0.2, 0.6), 1) * serial + rnorm(row_count, 0, 0.5)
  data$count <- rnbinom(row_count, mu = exp(eta), size = sample(c(2, 4, 50), 1)) *
    rbinom(row_count, 1, sample(c(0.75, 1), 1))
  share <- rbeta(row_count, 12 * plogis(eta - 1), 12 * plogis(1 - eta))
  data$share <- pmin(pmax(share, 1e-4), 1 - 1e-4)
  data$rating <- factor(findInterval(eta + rlogis(row_count) / 2, 0:2), ordered = TRUE)
  data
}

choose_limit <- function(mode, limits, default) if (mode == "early") sample(limits, 1) else default

define_lmer <- function(formula, plateau_start, default_start) list(
  package = "lme4",
  fit = function(data, mode) {
    limits <- if (mode == "early") list(maxeval = sample(4:30, 1)) else list()
    lme4::lmer(formula, data, start = if (mode == "plateau") plateau_start,
               control = lme4::lmerControl(optCtrl = limits))
  },
  build_reference = function(fit, data) {
    devfun <- lme4::lmer(formula, data, devFunOnly = TRUE)
    list(objective = devfun, estimate = lme4::getME(fit, "par"), default = default_start,
         lower = environment(devfun)$lower, upper = environment(devfun)$upper %||% Inf)
  })

define_glmer <- function(formula) list(
  package = "lme4",
  fit = function(data, mode) {
    limits <- if (mode == "early") list(maxfun = sample(10:150, 1)) else list()
    lme4::glmer(formula, data, poisson, start = if (mode == "plateau") list(theta = 1e-6),
                control = lme4::glmerControl(optCtrl = limits, nAGQ0initStep = mode == "default"))
  },
  build_reference = function(fit, data) {
    design <- model.matrix(~ x + arm, data)
    objective <- build_laplace_deviance(data$g, function(x, effects) {
      mean <- exp(drop(design %*% x[-1]) + effects)
      list(value = dpois(data$count, mean, log = TRUE), score = data$count - mean, weight = mean)
    })
    list(objective = objective, estimate = c(fit@theta, fit@beta), default = c(1, fit@beta))
  })

build_tmb_reference <- function(object, estimate) list(
  objective = function(x) 2 * object$fn(x), gradient = function(x) 2 * object$gr(x),
  estimate = estimate, default = ifelse(names(estimate) == "beta", estimate, 0))

build_plateau_start <- function(mode, theta_count) {
  if (mode == "plateau") list(theta = c(-14, numeric(theta_count - 1)))
}

define_glmmTMB <- function(formula, family, theta_count, ziformula = ~0) list(
  package = "glmmTMB",
  fit = function(data, mode) {
    limits <- list(iter.max = choose_limit(mode, 2:20, 300), eval.max = 400)
    glmmTMB::glmmTMB(formula, data, family, ziformula, start = build_plateau_start(mode, theta_count),
                     control = glmmTMB::glmmTMBControl(optCtrl = limits))
  },
  build_reference = function(fit, data) build_tmb_reference(fit$obj, fit$fit$par))

# A plain TMB object, optimized by hand. glmmTMB supplies the compiled template.
define_tmb <- function(formula, family, theta_count) list(
  package = "TMB",
  fit = function(data, mode) {
    parts <- glmmTMB::glmmTMB(formula, data, family, start = build_plateau_start(mode, theta_count),
                              doFit = FALSE)
    object <- TMB::MakeADFun(parts$data.tmb, parts$parameters, parts$mapArg, random = "b",
                             DLL = "glmmTMB", silent = TRUE)
    optim(object$par, object$fn, object$gr, method = "BFGS",
          control = list(maxit = choose_limit(mode, 2:20, 100)))
    TMB::sdreport(object)
    object
  },
  build_reference = function(fit, data) {
    build_tmb_reference(fit, fit$env$last.par.best[-fit$env$random])
  })

build_lme_control <- function(mode) {
  nlme::lmeControl(returnObject = TRUE, niterEM = if (mode == "default") 25 else 0,
                   msMaxIter = choose_limit(mode, 1:8, 50))
}
get_relative_covariance <- function(fit) as.matrix(fit$modelStruct$reStruct[[1]])
get_autocorrelation <- function(fit) coef(fit$modelStruct$corStruct, unconstrained = FALSE)
build_ar1_matrix <- function(correlation) toeplitz(correlation^(seq_len(VISIT_COUNT) - 1))

LME_SLOPE <- list(
  package = "nlme",
  fit = function(data, mode) {
    start <- if (mode == "plateau") diag(c(1e-12, 1)) else numeric()
    nlme::lme(y ~ x + arm, data, list(g = nlme::pdLogChol(start, ~x)),
              control = build_lme_control(mode))
  },
  build_reference = function(fit, data) list(
    objective = build_reml_deviance(data, function(x, rows) {
      effects <- cbind(1, data$x[rows]) %*% matrix(c(x[1:2], 0, x[3]), 2)
      diag(VISIT_COUNT) + tcrossprod(effects)
    }),
    estimate = chol(get_relative_covariance(fit))[c(1, 3, 4)], default = c(1, 0, 1)))

LME_AR1 <- list(
  package = "nlme",
  fit = function(data, mode) {
    start <- if (mode == "plateau") matrix(1e-12) else numeric()
    nlme::lme(y ~ x + arm, data, list(g = nlme::pdLogChol(start, ~1)), nlme::corAR1(),
              control = build_lme_control(mode))
  },
  build_reference = function(fit, data) list(
    objective = build_reml_deviance(data, function(x, rows) x[1]^2 + build_ar1_matrix(tanh(x[2])),
                                    is_constant = TRUE),
    estimate = c(sqrt(get_relative_covariance(fit)), atanh(get_autocorrelation(fit))),
    default = c(1, 0)))

GLS <- list(
  package = "nlme",
  fit = function(data, mode) {
    correlation <- nlme::corAR1(if (mode == "plateau") 0.999999 else 0, ~ time | g)
    control <- if (mode == "early") list(opt = "optim", msTol = 10^runif(1, -4, -1)) else list()
    nlme::gls(y ~ x + arm, data, correlation, nlme::varExp(form = ~time), control = control)
  },
  build_reference = function(fit, data) list(
    objective = build_reml_deviance(data, function(x, rows) {
      tcrossprod(exp(x[2] * seq_len(VISIT_COUNT))) * build_ar1_matrix(tanh(x[1]))
    }, is_constant = TRUE),
    estimate = c(atanh(get_autocorrelation(fit)), coef(fit$modelStruct$varStruct)),
    default = c(0, 0)))

MMRM <- list(
  package = "mmrm",
  fit = function(data, mode) {
    formula <- y ~ x + arm + us(visit | g)
    switch(mode,
      default = mmrm::mmrm(formula, data),
      early = mmrm::mmrm(formula, data, optimizer = "L-BFGS-B",
                         optimizer_control = list(factr = 10^runif(1, 8, 13))),
      plateau = mmrm::mmrm(formula, data, start = c(7, numeric(14))))
  },
  build_reference = function(fit, data) {
    build_tmb_reference(fit$tmb_object, setNames(fit$theta_est, rep("theta", 15)))
  })

CLMM <- list(
  package = "ordinal",
  fit = function(data, mode) {
    formula <- rating ~ x + arm + (1 | g)
    start <- c(seq_len(nlevels(data$rating) - 1) - 2, 0, 0)
    switch(mode,
      default = ordinal::clmm(formula, data = data),
      early = ordinal::clmm(formula, data = data, control = ordinal::clmm.control(
        method = "ucminf", maxeval = sample(2:15, 1))),
      plateau = ordinal::clmm(formula, data = data, start = c(start, log(1e-6))))
  },
  build_reference = function(fit, data) {
    design <- model.matrix(~ x + arm, data)[, -1]
    level <- as.integer(data$rating)
    objective <- build_laplace_deviance(data$g, function(x, effects) {
      eta <- drop(design %*% x[2:3]) + effects
      upper <- plogis(c(x[-(1:3)], Inf)[level] - eta)
      lower <- plogis(c(-Inf, x[-(1:3)])[level] - eta)
      list(value = log(upper - lower), score = upper + lower - 1,
           weight = upper * (1 - upper) + lower * (1 - lower))
    })
    estimate <- c(fit$ST[[1]], fit$beta, fit$alpha)
    list(objective = objective, estimate = estimate, default = c(1, estimate[-1]))
  })

MODELS <- list(
  "lmer, random slope" = define_lmer(y ~ x + arm + (x | g), c(1e-6, 0, 1), c(1, 0, 1)),
  "lmer, AR(1)" = define_lmer(y ~ x + arm + ar1(0 + visit | g), list(par = c(1e-6, 0)), c(1, 0)),
  "glmer, Poisson" = define_glmer(count ~ x + arm + (1 | g)),
  "glmmTMB, zero-inflated" = define_glmmTMB(count ~ x + arm + (1 | g), glmmTMB::nbinom2, 1, ~1),
  "glmmTMB, beta with a slope" = define_glmmTMB(share ~ x + arm + (x | g), glmmTMB::beta_family, 3),
  "glmmTMB, AR(1)" = define_glmmTMB(y ~ x + arm + ar1(0 + visit | g), gaussian, 2),
  "TMB, nbinom1" = define_tmb(count ~ x + arm + (1 | g), glmmTMB::nbinom1, 1),
  "lme, random slope" = LME_SLOPE,
  "lme, AR(1)" = LME_AR1,
  "gls, AR(1) with varExp" = GLS,
  "mmrm, unstructured" = MMRM,
  "clmm" = CLMM)
