# Regenerates kenward_roger.json. From this directory: Rscript kenward_roger.R
suppressMessages({library(lmerTest); library(pbkrtest)})
tight <- lmerControl("bobyqa", optCtrl = list(rhoend = 1e-10), check.conv.singular = "ignore")
rows <- function(x) unname(as.matrix(x))

# The same tables as cases.py, from which every `period`th row is then removed.
numbered <- function(d) transform(d, i = seq_len(nrow(d)), x = sin(seq_len(nrow(d))))
cake <- transform(numbered(lme4::cake), temperature = factor(temperature, ordered = FALSE))
tables <- list(
  uneven = subset(cake, i %% 7 != 0 & (i %% 5 != 0 | recipe != "A")),
  sleepstudy = numbered(sleepstudy), Penicillin = numbered(Penicillin), Pastes = numbered(Pastes),
  Dyestuff2 = numbered(Dyestuff2)
)
tests <- function(formula, table, row_count, period) {
  data <- head(tables[[table]], row_count)
  data <- droplevels(data[seq_len(nrow(data)) %% period != 0, ])
  fit <- suppressMessages(lmer(as.formula(formula), data, control = tight))
  joint <- KRmodcomp(fit, diag(length(fixef(fit)))[1:2, ])$test["Ftest", ]
  list(formula = formula, table = table, row_count = row_count, period = period,
       coefficients = rows(coef(summary(fit, ddf = "Kenward-Roger"))),
       terms = rows(anova(fit, type = 3, ddf = "Kenward-Roger")[, 3:6]),
       joint = unlist(joint[c("ndf", "ddf", "stat", "p.value")], use.names = FALSE))
}
answers <- list(
  tests("Reaction ~ Days + (Days | Subject)", "sleepstudy", 70, 4),
  tests("Reaction ~ Days + x + (Days || Subject)", "sleepstudy", 80, 3),
  tests("Reaction ~ Days + x + (x | Subject)", "sleepstudy", 180, 1000),
  tests("angle ~ recipe * temperature + (1 | recipe:replicate)", "uneven", 300, 4),
  tests("diameter ~ x + (1 | plate) + (1 | sample)", "Penicillin", 60, 7),
  tests("strength ~ cask + x + (1 | batch / cask)", "Pastes", 40, 3),
  tests("Yield ~ x + (1 | Batch)", "Dyestuff2", 30, 7)
)
jsonlite::write_json(answers, "kenward_roger.json", digits = I(9), auto_unbox = TRUE)
