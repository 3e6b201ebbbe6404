# Rscript tests/optimizers/r_answers.R > tests/optimizers/r_answers.json
rosenbrock <- function(x) 1000 + 100 * (x[2] - x[1]^2)^2 + (1 - x[1])^2
rosenbrock_gradient <- function(x) c(-400 * x[1] * (x[2] - x[1]^2) - 2 * (1 - x[1]), 200 * (x[2] - x[1]^2))
row_index <- 0:47
data <- data.frame(first = row_index %/% 6, second = row_index %% 6)
data$y <- 2 * sin(3 * data$first) + 3 * cos(2 * data$second) + sin(row_index^2)
reml <- lme4::lmer(y ~ (1 | first) + (1 | second), data, devFunOnly = TRUE)

record_points <- function(objective, minimize) {
  points <- NULL
  minimize(function(x) {
    points <<- rbind(points, x + 0, deparse.level = 0)
    objective(x)
  })
  points[c(TRUE, rowSums(abs(diff(points))) > 0), ]  # drop consecutive duplicates
}
oscillatory <- function(x) sum(sin(20 * x)) + exp(x[1] * x[2] + x[2] * x[3])

# glmer's Nelder_Mead stage starts at the nAGQ = 0 estimate, and takes its steps for beta there.
cbpp <- read.csv("convlab/tables/data/cbpp.csv")
cbpp_formula <- cbind(incidence, size - incidence) ~ factor(period) + size + (1 | herd)
first_stage <- lme4::glmer(cbpp_formula, cbpp, binomial, nAGQ = 0)
second_stage <- lme4::glmer(cbpp_formula, cbpp, binomial)

cat(jsonlite::toJSON(digits = 12, list(
  nlminb_exact = record_points(rosenbrock, function(f) nlminb(c(-1.2, 1), f, rosenbrock_gradient, lower = -5)),
  nlminb_numerical = record_points(reml, function(f) nlminb(c(1, 1), f, lower = 0)),
  bobyqa = record_points(reml, function(f) lme4::nloptwrap(c(1, 1), f, c(0, 0), c(Inf, Inf))),
  nelder_mead = lme4::Nelder_Mead(reml, c(1, 1), c(0, 0))$par,
  glmer_start = lme4::getME(first_stage, "theta"),
  glmer_steps = second_stage@optinfo$control$xst,
  richardson = numDeriv::hessian(oscillatory, c(2, -1.5, 0.5)),
  differences = lme4:::deriv12(reml, c(1, 2))
)), "\n", sep = "")
