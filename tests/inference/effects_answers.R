# Regenerates effects_answers.json. From this directory: Rscript effects_answers.R
suppressMessages({library(lmerTest); library(emmeans); library(glmmTMB)})
emm_options(lmer.df = "satterthwaite", msg.interaction = FALSE, msg.nesting = FALSE)
set.seed(1)

# The same tables as test_effects.py.
cake <- transform(lme4::cake, i = seq_along(angle), temperature = factor(temperature, ordered = FALSE))
cake <- transform(cake, x = 2 + sin(i), z = as.numeric(i %% 4 == 0),
                  oven = factor(i %% 11 %% ifelse(recipe == "A", 2, 3)))
cake$batch <- factor(paste0(cake$recipe, cake$oven))
cake$tray <- factor(paste0(cake$batch, ifelse(cake$oven == "0", cake$i %% 13 %% 2, 0)))
cake <- subset(cake, i %% 7 != 0)
herds <- transform(lme4::cbpp, x = sin(seq_along(size)))

tight <- lmerControl("bobyqa", optCtrl = list(rhoend = 1e-10))
gaussian <- function(formula) {
  formula <- as.formula(paste(formula, "+ (1 | recipe:replicate)"))
  suppressMessages(do.call(lmer, list(formula, quote(cake), control = tight)))
}

# Returns the labels and the numeric columns of a grid's summary, under convlab's column names.
tabulate <- function(grid, ...) {
  table <- summary(grid, infer = TRUE, ...)
  first <- match(attr(table, "estName"), names(table))
  limits <- attr(table, "clNames")
  list(labels = lapply(table[seq_len(first - 1)], as.character), estimate = table[[first]],
       se = table$SE, df = table$df, statistic = table[[grep("[tz].ratio", names(table))]],
       p_value = table$p.value, lower = table[[limits[1]]], upper = table[[limits[2]]])
}
answers <- list()

responses <- c("log(angle)", "log10(angle)", "log2(angle)", "log1p(angle)", "log(angle + 5)",
               "sqrt(angle)", "2 * sqrt(angle)")
for (response in responses) {
  grid <- emmeans(gaussian(paste(response, "~ recipe + temperature")), "recipe")
  answers[[response]] <- tabulate(grid, type = "response")
  if (response %in% c("log(angle)", "log10(angle)"))
    answers[[paste(response, "ratios")]] <- tabulate(pairs(grid), type = "response")
}

model <- gaussian("angle ~ recipe * temperature + z")
grid <- emmeans(model, "temperature", by = "recipe", cov.keep = character())
answers$holm <- tabulate(pairs(grid), adjust = "holm")
answers$binary <- tabulate(emmeans(model, "z", by = "recipe"))
answers$binary_pairs <- tabulate(pairs(emmeans(model, "z")))
answers$kenward_roger <- tabulate(pairs(emmeans(model, "recipe", lmer.df = "kenward-roger")))

model <- gaussian("angle ~ recipe * poly(x, 2) + temperature + log(temp):recipe")
grid <- emtrends(model, "recipe", var = "x", delta.var = 1e-7)
answers$slopes <- tabulate(grid)
answers$slope_pairs <- tabulate(pairs(grid))
model <- gaussian("angle ~ recipe * log(x)")
answers$slopes_at <- tabulate(
  emtrends(model, "recipe", by = "x", var = "x", at = list(x = c(1.5, 3)), delta.var = 1e-7))

for (fixed in c("recipe / oven", "recipe / batch", "recipe + batch")) {
  model <- gaussian(paste("angle ~ temperature +", fixed))
  inner <- sub(".* ", "", fixed)
  for (name in c("recipe", "temperature", inner))
    answers[[paste(fixed, name)]] <- tabulate(emmeans(model, name))
  answers[[paste(fixed, "pairs")]] <- tabulate(pairs(emmeans(model, "recipe")))
  answers[[paste(fixed, "within")]] <- tabulate(pairs(emmeans(model, inner, by = "recipe")))
}
answers$three_levels <- tabulate(emmeans(gaussian("angle ~ recipe + batch + tray"), "recipe"))

logistic <- glmmTMB(cbind(incidence, size - incidence) ~ period + x + (1 | herd), herds, binomial)
grid <- emmeans(logistic, "period")
answers$odds_ratios <- tabulate(pairs(grid), type = "response")
answers$risk_differences <- tabulate(pairs(regrid(grid)))
answers$dunnett <- tabulate(contrast(grid, "trt.vs.ctrl", ref = 2), type = "response", adjust = "mvt")
answers$coefficient_ratios <- tabulate(
  contrast(grid, "trt.vs.ctrl"), type = "response", adjust = "none")
rates <- glmmTMB(incidence ~ period + offset(log(size)) + (1 | herd), herds, poisson)
answers$rate_ratios <- tabulate(pairs(emmeans(rates, "period")), type = "response")
balanced <- lmer(angle ~ recipe + factor(temp) + (1 | recipe:replicate), lme4::cake, control = tight)
answers$dunnett_t <- tabulate(contrast(emmeans(balanced, "temp"), "trt.vs.ctrl"), adjust = "mvt")

lines <- vapply(answers, jsonlite::toJSON, "", digits = I(8), na = "string")
writeLines(c("{", paste0('"', names(lines), '": ', lines, c(rep(",", length(lines) - 1), "")), "}"),
           "effects_answers.json")
