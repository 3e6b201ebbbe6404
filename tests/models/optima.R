# The deviances in test_fitting.py. Run from the root of the repository.
read_table <- function(name) read.csv(sprintf("convlab/tables/data/%s.csv", name))
control <- lme4::lmerControl(optimizer = "bobyqa", optCtrl = list(rhoend = 1e-10))
fit_lmer <- function(formula, name, ...) lme4::lmer(formula, read_table(name), control = control, ...)
fit_glmmtmb <- function(formula, name, family) glmmTMB::glmmTMB(formula, read_table(name), family = family)
fits <- list(
  slopes = fit_lmer(Reaction ~ Days + (Days | Subject), "sleepstudy"),
  crossed_ml = fit_lmer(diameter ~ 1 + (1 | plate) + (1 | sample), "penicillin", REML = FALSE),
  singular = fit_lmer(Yield ~ 1 + (1 | Batch), "dyestuff2"),
  ill_conditioned = fit_lmer(size ~ Time * treat + (Time | tree), "sitka89", start = c(9, 0, 0.005)),
  binomial = fit_glmmtmb(cbind(incidence, size - incidence) ~ factor(period) + (1 | herd), "cbpp", binomial),
  poisson = fit_glmmtmb(incidence ~ 1 + (1 | herd), "cbpp", poisson),
  negative_binomial = fit_glmmtmb(TICKS ~ 1 + (1 | LOCATION), "grouseticks", glmmTMB::nbinom2),
  gamma = fit_glmmtmb(Reaction ~ Days + (1 | Subject), "sleepstudy", Gamma("log"))
)
for (name in names(fits)) cat(sprintf("%s %.7f\n", name, -2 * logLik(fits[[name]])))
