# Regenerates r_answers.json. From this directory: Rscript r_answers.R
suppressMessages({library(lmerTest); library(emmeans); library(glmmTMB)})
emm_options(lmer.df = "satterthwaite", msg.interaction = FALSE)
tight <- lmerControl("bobyqa", optCtrl = list(rhoend = 1e-10), check.conv.singular = "ignore")
rows <- function(x) unname(as.matrix(x))

# The same tables as cases.py.
numbered <- function(d) transform(d, i = seq_len(nrow(d)), w = 1 + seq_len(nrow(d)) %% 3)
cake <- numbered(lme4::cake)
cake <- transform(cake, temperature = factor(temperature, ordered = FALSE), x = 2 + sin(i))
uneven <- subset(cake, i %% 7 != 0 & (i %% 5 != 0 | recipe != "A"))
tables <- list(
  cake = cake, uneven = uneven, gappy = subset(uneven, recipe != "B" | temperature != "195"),
  sleepstudy = transform(numbered(sleepstudy), x = sin(i)), Dyestuff2 = Dyestuff2, Pastes = Pastes,
  Penicillin = Penicillin, cbpp = numbered(cbpp), grouseticks = grouseticks, Sitka89 = MASS::Sitka89
)
gaussian <- function(formula, table, weighted = FALSE) {
  arguments <- list(as.formula(formula), tables[[table]], control = tight)
  if (weighted) arguments$weights <- tables[[table]]$w
  suppressMessages(do.call(lmer, arguments))
}
case <- function(formula, table, ..., weights = NULL) {
  list(model = list(formula, table, list(weights = weights)), ...)
}

tests <- function(formula, table, weights = NULL) {
  fit <- gaussian(formula, table, !is.null(weights))
  terms <- function(type) rows(suppressMessages(anova(fit, type = type))[, 3:6])
  case(formula, table, weights = weights, coefficients = rows(coef(summary(fit))),
       type2 = terms(2), type3 = terms(3))
}
# Roots of lme4's ML deviance. Its own profile() is slower, and interpolates.
profiled <- function(formula, table, weights = NULL) {
  data <- tables[[table]]
  arguments <- list(as.formula(formula), data, REML = FALSE)
  if (!is.null(weights)) arguments$weights <- data$w
  parts <- do.call(lFormula, arguments)
  fit <- refitML(gaussian(formula, table, !is.null(weights)))
  components <- as.data.frame(VarCorr(fit), order = "lower.tri")
  best <- components$sdcor
  last <- length(best)
  is_corr <- !is.na(components$var2)
  limits <- function(least, ends, centre) sapply(ends, function(end) {
    excess <- function(value) least(value) + 2 * c(logLik(fit)) - qchisq(0.95, 1)
    if (excess(end) < 0) end else uniroot(excess, sort(c(end, centre)), tol = 1e-6)$root
  })
  fixed <- function(k) {
    reduced <- mkLmerDevfun(parts$fr, parts$X[, -k, drop = FALSE], parts$reTrms, REML = FALSE)
    least <- function(value) {
      environment(reduced)$resp$setOffset(value * parts$X[, k])
      nlminb(getME(fit, "theta") + 0.1, reduced)$objective
    }
    limits(least, fixef(fit)[[k]] + c(-4, 4) * sqrt(vcov(fit)[k, k]), fixef(fit)[[k]])
  }
  whole <- do.call(mkLmerDevfun, parts)
  unprofiled <- function(x) {
    theta <- if (any(is_corr)) c(x[1], x[3] * c(x[2], sqrt(1 - x[2]^2))) else x[-last]
    value <- whole(theta / x[last])
    ratio <- with(environment(whole), resp$wrss() + pp$sqrL(1)) / nrow(data) / x[last]^2
    value + nrow(data) * (ratio - 1 - log(ratio))
  }
  random <- function(k) {
    start <- best + 0.1 * best[last] * !is_corr
    least <- function(value) {
      nlminb(start[-k], function(x) unprofiled(append(x, value, k - 1)), scale = 1 / (start[-k] + is_corr[-k]),
             lower = c(-is_corr[-last], 0.1 * best[last])[-k], upper = ifelse(is_corr, 1, Inf)[-k])$objective
    }
    ends <- if (is_corr[k]) c(-1, 1) else if (k == last) c(0.5, 2) * best[k] else c(0, 4 * max(best))
    limits(least, ends, best[k])
  }
  case(formula, table, weights = weights,
       limits = rows(t(cbind(sapply(seq_along(fixef(fit)), fixed), sapply(seq_len(last), random)))))
}
# glmmTMB has log SDs, and the log of the Gamma's shape or the negative binomial's size.
generalized <- function(formula, table, family, options) {
  fit <- glmmTMB(as.formula(formula), tables[[table]], family)
  kinds <- names(fit$fit$par)
  natural <- function(limits) {
    rows(rbind(limits[kinds == "beta", ], exp(limits[kinds == "theta", ]),
               exp(-limits[kinds == "betadisp", 2:1])))
  }
  best <- fit$fit$par
  wald <- best + outer(sqrt(diag(fit$sdr$cov.fixed)), qnorm(c(0.025, 0.975)))
  zeta <- function(k, value) {
    whole <- function(x) append(x, value, k - 1)
    least <- nlminb(best[-k], function(x) fit$obj$fn(whole(x)), function(x) fit$obj$gr(whole(x))[-k])
    sqrt(2 * (least$objective - fit$fit$objective))
  }
  limit <- function(k, side) {
    value <- wald[k, side]
    repeat {
      stretch <- qnorm(0.975) / zeta(k, value)
      value <- best[k] + (value - best[k]) * stretch
      if (abs(stretch - 1) < 1e-5) return(value)
    }
  }
  limits <- outer(seq_along(best), 1:2, Vectorize(limit))
  list(model = list(formula, table, options), limits = natural(limits), wald = natural(wald))
}
means <- function(formula, table, names, by = NULL, at = list()) {
  grid <- emmeans(gaussian(formula, table), names, by = by, at = at)
  pairs <- summary(pairs(grid), infer = TRUE)
  case(formula, table, names = names, by = as.list(by), at = at,
       means = rows(summary(grid)[c("emmean", "SE", "df", "lower.CL", "upper.CL")]),
       pairs = rows(pairs[c("estimate", "SE", "df", "t.ratio", "p.value", "lower.CL", "upper.CL")]))
}

split_plot <- "angle ~ recipe * temperature + (1 | recipe:replicate)"
slopes <- "Reaction ~ Days + (Days | Subject)"
herds <- "cbind(incidence, size - incidence) ~ period + (1 | herd)"
sleep <- gaussian(slopes, "sleepstudy")
rates <- glmmTMB(incidence ~ period + offset(log(size)) + (1 | herd), tables$cbpp, poisson)
rate_grid <- emmeans(rates, "period")
new <- data.frame(Days = c(0, 4.5, 12), Subject = c("308", "335", "372"))
answers <- list(
  tests = list(
    tests(slopes, "sleepstudy"), tests(slopes, "sleepstudy", "w"), tests(split_plot, "cake"),
    tests(split_plot, "uneven"), tests(split_plot, "uneven", "w"), tests(split_plot, "gappy"),
    tests("angle ~ recipe * x + temperature + (1 | recipe:replicate)", "uneven"),
    tests("angle ~ recipe * temperature + poly(x, 2) + (1 | recipe:replicate)", "uneven"),
    tests("angle ~ recipe * poly(x, 2) + (1 | recipe:replicate)", "uneven"),
    tests("angle ~ 0 + recipe + x + (1 | recipe:replicate)", "uneven"),
    tests("Reaction ~ Days + x + (x | Subject)", "sleepstudy"),
    tests("Reaction ~ Days + x + (Days + x || Subject)", "sleepstudy"),
    tests("Yield ~ 1 + (1 | Batch)", "Dyestuff2"),
    tests("size ~ Time * treat + (Time | tree)", "Sitka89")
  ),
  profiles = list(
    profiled(slopes, "sleepstudy"), profiled(slopes, "sleepstudy", "w"),
    profiled("Yield ~ 1 + (1 | Batch)", "Dyestuff2"),
    profiled("strength ~ 1 + (1 | batch / cask)", "Pastes"),
    profiled("diameter ~ 1 + (1 | plate) + (1 | sample)", "Penicillin")
  ),
  generalized = list(
    generalized(herds, "cbpp", binomial, list(family = "binomial")),
    generalized(herds, "cbpp", binomial("cloglog"), list(family = "binomial", link = "cloglog")),
    generalized("incidence ~ period + offset(log(size)) + (1 | herd)", "cbpp", poisson, list(family = "poisson")),
    generalized("TICKS ~ YEAR + (1 | BROOD)", "grouseticks", nbinom2, list(family = "negative_binomial")),
    generalized("Reaction ~ Days + (1 | Subject)", "sleepstudy", Gamma("log"), list(family = "gamma", link = "log"))
  ),
  means = list(
    means(split_plot, "uneven", "temperature"), means(split_plot, "uneven", "recipe", "temperature"),
    means(split_plot, "gappy", "recipe", "temperature"),
    means("angle ~ recipe * log(x) + temperature + (1 | recipe:replicate)", "uneven", "recipe"),
    means("Reaction ~ poly(Days, 2) + (Days | Subject)", "sleepstudy", "Days", at = list(Days = c(0, 3, 9)))
  ),
  rates = rows(summary(rate_grid, type = "response")[, c(2, 3, 5, 6)]),
  rate_pairs = rows(summary(pairs(rate_grid))[c("estimate", "SE", "p.value")]),
  joint = unlist(contest(sleep, rbind(c(1, 0), c(1, 9)))[3:6], use.names = FALSE),
  contrast = unlist(contest1D(sleep, c(1, 9), confint = TRUE)[c(1:4, 7, 5:6)], use.names = FALSE),
  coef = rows(coef(sleep)$Subject),
  predicted = unname(predict(sleep, new)), population = unname(predict(sleep, new, re.form = NA)),
  compared = rows(suppressMessages(anova(gaussian("Reaction ~ 1 + (Days | Subject)", "sleepstudy"), sleep))[c(1:3, 5:8)])
)
jsonlite::write_json(answers, "r_answers.json", digits = I(9), auto_unbox = TRUE, null = "null", na = "null")
