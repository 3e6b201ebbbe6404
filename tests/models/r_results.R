# Regenerates r_results.json: Rscript tests/likelihood/r_results.R
suppressMessages({library(lme4); library(glmmTMB)})
data(Sitka89, package = "MASS")
some <- function(x) unique(round(seq(1, length(x), length.out = 7)))

answers <- function(fit, data, formula, options) {
  tmb <- inherits(fit, "glmmTMB")
  own <- function(x) if (tmb) x$cond else x
  rows <- some(fitted(fit))
  effects <- as.data.frame(ranef(fit))
  effects <- effects[some(effects$grp), ]
  residual <- function(type) unname(residuals(fit, type = type)[rows])
  list(
    data = data, formula = formula, options = options, source = if (tmb) "glmmTMB" else "lme4",
    deviance = -2 * c(logLik(fit)), aic = AIC(fit), bic = BIC(fit), sigma = sigma(fit),
    fixef = as.list(own(fixef(fit))), se = I(unname(sqrt(diag(as.matrix(own(vcov(fit))))))),
    ranef = effects[c("grpvar", "term", "grp", "condval", "condsd")],
    rows = rows - 1, fitted = unname(fitted(fit)[rows]), residuals = residual("response"),
    pearson = residual("pearson"), deviance_residuals = residual("deviance")
  )
}
tight <- list(rhoend = 1e-10, maxfun = 1e5)
linear <- function(data, formula, reml = TRUE, weights = NULL) {
  table <- get(data)
  table$w <- if (is.null(weights)) 1 else table[[weights]]
  control <- lmerControl("bobyqa", optCtrl = tight)
  fit <- lmer(as.formula(formula), table, REML = reml, weights = w, control = control)
  answers(fit, data, formula, c(list(reml = reml), weights = weights))
}
generalized <- function(data, formula, family, points = 1) {
  control <- glmerControl("bobyqa", optCtrl = tight, tolPwrss = 1e-14)
  fit <- glmer(as.formula(formula), get(data), family, control = control, nAGQ = points)
  answers(fit, data, formula, list(
    family = family$family, link = family$link, information = "expected", quadrature = points
  ))
}
template <- function(data, formula, family, name = family$family) {
  control <- glmmTMBControl(optimizer = optim, optArgs = list(method = "BFGS"),
                            optCtrl = list(reltol = 1e-15, maxit = 1000))
  fit <- glmmTMB(as.formula(formula), get(data), family, control = control)
  answers(fit, data, formula, list(family = name, link = family$link))
}

herds <- "cbind(incidence, size - incidence) ~ period + (1 | herd)"
nails <- "outcome ~ treatment * time + (1 | patientID)"
results <- list(
  sleepstudy = linear("sleepstudy", "Reaction ~ Days + (Days | Subject)"),
  uncorrelated_ml = linear("sleepstudy", "Reaction ~ Days + (Days || Subject)", FALSE),
  crossed = linear("Penicillin", "diameter ~ 1 + (1 | plate) + (1 | sample)"),
  nested = linear("Pastes", "strength ~ 1 + (1 | batch/cask)", FALSE),
  weighted = linear("Sitka89", "size ~ treat + (1 | tree)", weights = "Time"),
  logit = generalized("cbpp", herds, binomial()),
  probit_expected = generalized("cbpp", herds, binomial("probit")),
  poisson = generalized("grouseticks", "TICKS ~ YEAR + (1 | BROOD) + (1 | LOCATION)", poisson()),
  quadrature = generalized("toenail", nails, binomial(), 7),
  quadrature_expected = generalized("toenail", nails, binomial("probit"), 3),
  cloglog = template("cbpp", herds, binomial("cloglog")),
  toenail = template("toenail", nails, binomial()),
  negative_binomial = template("grouseticks", "TICKS ~ YEAR + (1 | BROOD)", nbinom2(),
                               "negative_binomial"),
  gamma = template("sleepstudy", "Reaction ~ Days + (Days | Subject)", Gamma("log"))
)
lines <- vapply(results, jsonlite::toJSON, "", auto_unbox = TRUE, digits = I(10))
script <- sub("--file=", "", grep("--file=", commandArgs(), value = TRUE))
writeLines(c("{", paste0('"', names(lines), '": ', lines, collapse = ",\n"), "}"),
           sub("R$", "json", script))
