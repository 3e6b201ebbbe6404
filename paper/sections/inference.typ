#import "../layout.typ": *
#import "../results.typ": *

= What numerical error does to inference <inference>

== An audit of published examples

#let audit = read-result("audit")
#let total = audit.summary.real_default
#let models = audit.models.filter(model => model.is_real_default)
#let wrong = models.filter(model => model.is_wrong)
#let short = wrong.filter(model => model.failed_checks == ("optimizer",))
#let approximate = find-row(wrong, failed_checks: ("approximation",))
#assert-claim(total.judged == total.models and total.models >= 100, "the audit judges at least 100 models.")
#assert-claim(total.wrong_confirmed == total.wrong, "the packages confirm every failure in the audit.")
#assert-claim(short.len() + 1 == total.wrong and total.not_converged_by_a_tenth == 0, "all failures but one are negligible shortfalls of the optimizer.")
#assert-claim(approximate.data == "toenail" and not approximate.has_warned, "the one serious failure is toenail, with no warning.")
#assert-claim(total.changed_tests == 0, "no conclusion in the audit changes.")

We ran the examples on #audit.selection.pages help pages of lme4, glmmTMB @glmmtmb, nlme @nlme, mmrm @mmrm, ordinal @ordinal, lmerTest and pbkrtest, and captured every fit that they make outside functions and loops. Without duplicates there were #audit.selection.models mixed or
correlated-error models. Of these, #total.models are fits to real data with the package's default settings, and we gave each the verdict of @verdict. A fit is _wrong_ if a check fails. A conclusion changes if the $p$-value of a fixed effect crosses 0.05 when the fit is corrected.

#let format-counts(label, row) = (label, ..(row.models, row.warned, row.wrong, row.global_optimum_proven, row.approximation_not_checked).map(count), of(row.changed_tests, row.tests))
#build-table(
  [The audit of fits to real data with default settings. Messages about singular fits do not count as warnings. The approximation is not checked for models that convlab does not implement.],
  ([Function], [Models], [Warned], [Wrong], [Optimum proved \ global], [Approximation \ not checked], [Conclusions \ changed]),
  (
    ..audit.summary.by_fitter.sorted(key: row => -row.models).map(row => format-counts(raw(row.fitter), row)),
    (table.hline(stroke: 0.4pt),),
    format-counts([All], total),
  ),
) <audit>

The result is reassuring (@audit). The packages warned about #total.warned fits, and #total.wrong were wrong, of which #total.wrong_and_warned had a warning. Each failure was confirmed by the package's own objective or quadrature. Of the wrong fits, #short.len() stopped short by at most
#num(calc.max(..short.map(model => model.distance))) standard errors, which is harmless. The other is `glmer`’s fit of the toenail trial. It has no warning, is #num(approximate.approximation_distance) standard errors from the maximum-likelihood estimate, and has a standard error that is off by a factor of
#num(approximate.max_standard_error_ratio). No conclusion changed, but only #count(sum-field(wrong, "test_count")) of the #count(total.tests) tests belong to wrong fits. Package authors presumably choose examples that work, so we read this as the best case. The rest of this section shows that ordinary features of data are enough to do worse.

== Three fits that mislead <examples>

#let (sitka, toenail, grouseticks, ..) = read-result("examples")
#let compute-z(fit) = fit.estimate / fit.se
#assert-claim(sitka.reported.singular and not sitka.reported.warned and not sitka.optimum_singular, "lme4 only calls its fit of Sitka89 singular, and wrongly.")
#assert-claim(calc.abs(sitka.reported.deviance - sitka.restarted.deviance - sitka.gap) < 0.01, "lme4 reproduces the gap on Sitka89.")
#assert-claim(calc.abs(compute-z(sitka.reported)) > 2 and calc.abs(compute-z(sitka.restarted)) < 1.9, "the effect of ozone loses its significance.")
#assert-claim(toenail.laplace.status == "converged" and toenail.reported, "the Laplace fit of toenail converges and is reported as inaccurate.")
#assert-claim(grouseticks.status == "converged" and grouseticks.checks.standard_errors == "failed" and grouseticks.reported.warned, "lme4's fit of grouseticks is converged, with a warning and wrong standard errors.")

#block(sticky: true)[We chose the following models of well-known data to show the mechanisms, so they are not evidence of frequency.]

*Stopping short.* For the growth of Sitka spruce @sitka, #sitka.software fits #raw(sitka.formula) with no convergence warning, and calls the result singular. The optimum is not singular, and lme4’s own deviance
there is lower by #num(sitka.gap). The standard error of the coefficient for ozone was too small: its $t$ statistic goes from #num(compute-z(sitka.reported)) to #num(compute-z(sitka.restarted)), and is no longer significant.

*A poor approximation.* In the toenail trial @toenail, with few binary responses for each patient, the Laplace fit converges to an intercept of #num(toenail.laplace.intercept, digits: 3) and a random-effect SD of #num(toenail.laplace.sd, digits: 3).
Quadrature on #toenail.points points gives #num(toenail.quadrature.intercept, digits: 3) and #num(toenail.quadrature.sd, digits: 3). One parameter alone moves by #num(toenail.shift) standard errors, which no test of convergence can see.

*Wrong standard errors.* For ticks on grouse chicks @grouseticks, `glmer` reaches the optimum of #raw(grouseticks.formula), and warns. Its standard errors come from a finite-difference Hessian, which can be unreliable @lme4-manual. It reports
$z$ = #num(compute-z(grouseticks.reported)) for altitude, where glmmTMB gives #num(compute-z(grouseticks.glmmTMB)). A user who had confirmed the estimates with other optimizers, and so dismissed the warning, could still publish the wrong value.

== Non-convergence and the type I error

#let errors = read-records("type_one_error").filter(row => row.optimizer == "lme4")
#let shifts = errors.map(row => row.shift).dedup()
#let get-error(shift, handling) = find-row(errors, shift: shift, handling: handling)
#let format-rate(row) = [#fixed(100 * row.type_1_error, 1) (#fixed(100 * row.type_1_error_mcse, 1))]
#let worst(handling) = get-error(shifts.last(), handling)
#let is-inflated(row) = row.type_1_error > 0.05 + 3 * row.type_1_error_mcse
#assert-claim(("keep", "drop", "restart").all(handling => is-inflated(worst(handling))), "no handling repairs the type I error at the largest shift.")
#assert-claim(shifts.all(shift => calc.abs(get-error(shift, "optimum").type_1_error - 0.05) < 0.02), "the test at the optimum has its nominal level.")
#assert-claim(worst("drop").singular_rate == 1, "every fit without a warning is singular at the largest shift.")
#assert-claim(not is-inflated(get-error(shifts.at(1), "keep")) and get-error(shifts.at(1), "keep").flagged_rate > 0.5, "at the middle shift most fits warn, and the test is sound.")

We simulated `y ~ x + (x | g)` with 20 groups, `x` from 0 to 5 in each, and no mean effect of `x`, and then added a constant to `x`, as happens when time is recorded as a date. That changes neither the model nor the correct test, only the
conditioning of $theta$. The test uses lme4’s standard errors, with Satterthwaite’s degrees of freedom computed by convlab. @type-one gives its type I error under each way of treating lme4’s warnings, with Monte Carlo standard errors @morris.

#build-table(
  [Type I error of a 5% test, in per cent, in #count(worst("keep").fits) data sets. Flagged fits are kept, dropped, or restarted once from their own estimate. In brackets are Monte Carlo standard errors.],
  ([Constant], [lme4 warns], [Keep], [Drop], [Restart], [At the optimum]),
  shifts.map(shift => (
    count(shift), percent(get-error(shift, "keep").flagged_rate), ..("keep", "drop", "restart", "optimum").map(handling => format-rate(get-error(shift, handling))),
  )),
  text-columns: 0,
) <type-one>

The rate of warnings is no guide to the damage. With a constant of #count(shifts.at(1)), most fits are flagged and the test is sound. With #count(shifts.last()), fewer are flagged and the type I error is #percent(worst("keep").type_1_error).
Dropping the flagged fits does not help, because the other #count(worst("drop").tests) are all singular and so were never checked. A simulation study that followed any of these three practices would blame the test for the failure of the optimizer.
#assert-claim(worst("keep").flagged_rate < get-error(shifts.at(1), "keep").flagged_rate, "fewer fits are flagged at the largest shift.")

== The Laplace approximation and coverage

#let laplace = read-result("laplace_inference")
#let designs = laplace.designs
#let format-pair(design, format, key) = [#format(design.laplace.at(key)) / #format(design.accurate.at(key))]
#let format-share(share) = count(100 * share)
#let fewest = calc.min(..designs.values().map(design => design.data_sets))

We simulated logistic models with a random intercept, a covariate within clusters, and a treatment between clusters that has no effect. Each data set was fitted by convlab on the Laplace deviance, which `glmer` and glmmTMB use by default, and on the
accurately integrated one (@laplace-coverage).

#build-table(
  [Laplace / accurate integration, in #laplace.replicates data sets for each design#if fewest < laplace.replicates [, less at most #count(laplace.replicates - fewest) in which a fit had no optimum]. Coverage is that of 95% Wald intervals. A rate near 5% or 95% has a Monte Carlo standard error of #num(100 * calc.sqrt(0.05 * 0.95 / fewest)) points.],
  ([Clusters \ × size], [True \ intercept], [True \ SD], [Median \ estimated SD], [Coverage of \ intercept, %], [Coverage of \ slope, %], [Type I error of \ treatment, %]),
  designs.values().map(design => (
    [#design.truth.cluster_count × #design.truth.cluster_size], [#design.truth.intercept], [#design.truth.sd],
    format-pair(design, x => fixed(x, 2), "sd"),
    ..("intercept_coverage", "x_coverage").map(key => format-pair(design, format-share, key)),
    format-pair(design, x => fixed(100 * x, 1), "type_1_error"),
  )),
) <laplace-coverage>

#let (large, pairs, rare, hardest) = designs.values()
#let get-bias(design, method) = design.at(method).sd / design.truth.sd - 1
#let get-change(design, key) = calc.abs(design.laplace.at(key) - design.accurate.at(key))
#assert-claim(("sd", "intercept_coverage", "type_1_error").all(key => get-change(large, key) < 0.02), "the approximation makes no difference in large clusters.")
#assert-claim(get-bias(pairs, "laplace") < -0.1 and get-bias(rare, "laplace") > 0.1, "the Laplace bias in the SD has either sign.")
#assert-claim(designs.values().all(design => calc.abs(get-bias(design, "accurate")) < 0.05), "accurate integration removes the bias in the SD.")
#assert-claim(hardest.laplace.intercept_coverage < 0.8 and hardest.accurate.intercept_coverage > 0.9, "the approximation spoils the intercept's coverage in the last design.")
#assert-claim(designs.values().all(design => get-change(design, "x_coverage") < 0.04 and get-change(design, "type_1_error") < 0.04), "the slope and the treatment are little affected.")
#assert-claim(large.accurate.type_1_error > 0.07, "the type I error in the first design is high under both methods.")
#let (original, further) = read-result("cluster_level")
#assert-claim(original.proportions > 0.07 and further.wald < 0.065 and calc.abs(further.default - 0.05) < 0.01, "that high type I error is mostly Monte Carlo error.")

With large clusters the approximation makes no difference. The high type I error in that row is mostly Monte Carlo error: a _t_ test of the clusters’ proportions rejects in #percent(original.proportions) of the same data sets. In #count(further.data_sets) further ones, the Wald test of the Laplace fit rejects in #fixed(100 * further.wald, 1)%, and convlab’s default test, which corrects for the number of clusters, in #fixed(100 * further.default, 1)%. With small clusters it biases the SD, in either direction: the median is #percent(-get-bias(pairs, "laplace")) too low in pairs and #percent(get-bias(rare, "laplace")) too high with rare events.
In the last design, which resembles the toenail trial, the interval for the intercept covers #percent(hardest.laplace.intercept_coverage) of the time, against #percent(hardest.accurate.intercept_coverage) with accurate integration. The rates for the slope and the treatment change by less than four points.
In these designs, then, the approximation harms the variance and the intercept more than the tests of effects. That agrees with the audit.
