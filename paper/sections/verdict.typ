#import "../layout.typ": *
#import "../results.typ": *

= A verdict on all four errors <verdict>

The verdict makes the checks in @checks. Each is reported as passed, failed or not checked, so the reader sees which could not be made. The limits are conventions.
An error of 0.01 standard errors is too small to matter, and a bias of 0.5 standard errors lowers the coverage of a 95% interval to 92%.

#build-table(
  [The four checks.],
  ([Check], [Compares], [Fails beyond]),
  (
    ([Optimizer], [The estimate with the local optimum that a descent reaches], [0.01 standard errors]),
    ([Global optimum], [That optimum with any lower one; it passes only with a proof], [0.01 standard errors]),
    ([Approximation], [That optimum with the optimum of the exact likelihood], [0.5 standard errors]),
    ([Standard errors], [The reported ones with those from the curvature at the optimum], [10%]),
  ),
  text-columns: 3,
) <checks>

== The optimizer <optimizer>

The check finishes the minimization, by trust-region Newton steps on an exact gradient, and reports the distance covered. A failed check comes with a _witness_, a point of lower deviance that anyone
can evaluate in their own program. The deviance and its gradient both follow from a sparse Cholesky factor of $C = Lambda^top Z^top W Z Lambda + I$, for the weights $W$: the entries of $C^(-1)$ on that factor's pattern
give $G = partial d \/ partial Sigma$. In a generalized model, one more solve accounts for the movement of the weights.

The boundary needs care. Since $partial d \/ partial Lambda = 2 G Lambda$, the gradient in $theta$ vanishes at $Lambda = 0$ whether or not that is the optimum, and a zero on the diagonal of $Lambda$ can hide directions of descent. The first-order
conditions for a minimum over positive semidefinite $Sigma$ are instead
$ G Sigma = 0, quad G succ.eq 0. $
As in low-rank semidefinite optimization @journee, we work with a factor of $Sigma$ and use second derivatives. At each step we write $Lambda = U "diag"(s)$, with the eigenvectors $U$ of $Sigma$, and move to
$U ("diag"(s) + T)$ for a lower-triangular $T$. These coordinates have no bounds, and each way of raising the rank of $Sigma$ appears as a direction whose curvature is given by $2 G$. A singular fit is thus either confirmed or refuted.
For a model that convlab does not implement, the same descent runs on the other package's own objective, with finite-difference steps chosen from its measured noise, after Moré and Wild @more-wild. Where a package’s inner iteration shifts its deviance, as in `glmer`, the limit is widened to match, up to 0.1 standard errors.

#let verdicts = read-result("verdicts")
#let external = read-result("external_fits")
#let count-outcomes(outcomes) = {
  let get(name) = outcomes.at(name, default: 0)
  (bad: get("miss") + get("rightly flagged"), missed: get("miss"), good: get("false alarm") + get("rightly passed"), false_alarms: get("false alarm"))
}
#let kinds = (verdicts.gaussian, verdicts.generalized)
#let counts = kinds.map(kind => count-outcomes(kind.outcome))
#let band-counts = kinds.map(kind => count-outcomes(kind.borderline_outcome))
#let sum-kinds(key) = kinds.map(kind => kind.at(key)).map(value => if type(value) == array { value.len() } else { value }).sum()
#let elsewhere = kinds.map(kind => kind.outcome.at("better optimum elsewhere", default: 0)).sum()
#let format-row(label, row) = (label, of(row.missed, row.bad), of(row.false_alarms, row.good))
#let external-good = read-records("external_fits").filter(row => type(row.search_gap) == float and row.search_gap < 5e-5).len()
#assert-claim(external.total.judged == external.total.fits, "every fit by another package has a verdict.")
#assert-claim(counts.all(row => row.bad > 50), "both kinds of model have many bad fits.")

Judging the verdict by convlab's own optimum would be circular, so @verdict-errors uses references that share no code with it. The first four rows are from small, unbalanced and often badly scaled designs, with covariance matrices up to $4 times 4$.
We stopped #of(sum-kinds("stopped_early"), sum-kinds("fits")) fits early, started others at zero, and moved some to near the limit. A dense implementation then descended from each estimate. It confirmed
#of(sum-kinds("witnesses") - sum-kinds("witness_not_lower_seeds"), sum-kinds("witnesses")) witnesses, and
#of(sum-kinds("boundary_compared") - sum-kinds("boundary_mislabelled_seeds"), sum-kinds("boundary_compared")) statements of whether the optimum is singular.
The table omits #count(sum-kinds("fits") - sum-field(counts, "bad") - sum-field(counts, "good") - elsewhere) fits that had no optimum or no computable deviance#if elsewhere > 0 [, and #count(elsewhere) at a local optimum from which the reference jumped to a better one].

#build-table(
  [Errors of the optimizer check. The borderline fits are those between 0.005 and 0.02 standard errors, and are included in the row above. The last row has #external.models.len() models, many of which convlab does not implement, and the reference is `nlminb` from three starts. It does not score fits between 0.007 and 0.014 standard errors, of which there were #count(external.total.fits - external.total.short - external-good).],
  ([Fits], [Bad fits missed], [Good fits flagged]),
  (
    format-row([Gaussian], counts.at(0)),
    format-row(indent[borderline], band-counts.at(0)),
    format-row([Binomial, Poisson, negative binomial and Gamma], counts.at(1)),
    format-row(indent[borderline], band-counts.at(1)),
    format-row(
      [By #join-list(external.packages.map(row => row.package))],
      (missed: external.total.misses, bad: external.total.short, false_alarms: external.total.false_alarms, good: external-good),
    ),
  ),
) <verdict-errors>

#assert-claim(external.total.false_alarms == 1, "the reference search is at fault in the only flagged good fit by another package.")
The one flagged fit in the last row is a failure of the reference. Our search found a better optimum at a correlation of 1, and glmmTMB's own objective is lower there.

== The global optimum

Up to a constant, the Gaussian deviance is a concave log-determinant plus a multiple of $log r^2(Sigma)$, where $r^2$ is the generalized residual sum of squares. Replacing $1 \/ r^2$ by a tangent plane gives a lower bound whose minimum over a
polytope is at a vertex; the supplement has the proof. Branch and bound then brings the bound to within 0.001 of the lowest deviance, or finds a lower optimum. We apply it to models with up to five covariance parameters: scalar variances, and at
most one $2 times 2$ matrix. For other models, further starts can refute a fit but cannot pass it.

#let optima = read-result("local_optima")
#let families = (optima.gaussian, optima.binomial, optima.poisson)
#let certificates = optima.gaussian.certificates
#let covered = certificates.attempted - certificates.by_shape.at("two slopes").attempted
#assert-claim(certificates.bound_above_known_deviance == 0, "no lower bound exceeds a known deviance.")
#assert-claim(sum-field(families, "worse_with_guard") < sum-field(families, "worse_without_guard"), "the further starts help.")
In small and unbalanced designs, one descent ended more than #optima.worse_by above the lowest known deviance in #of(optima.gaussian.worse_without_guard, optima.gaussian.fits) Gaussian models, and in
#of(sum-field(families.slice(1), "worse_without_guard"), sum-field(families.slice(1), "fits")) binomial and Poisson ones. convlab's default fit tries further starts where the design calls for them, and that left
#count(optima.gaussian.worse_with_guard) and #count(sum-field(families.slice(1), "worse_with_guard")). The lowest known deviance comes from our own search with #optima.starts more starts, so these counts are lower bounds.
We gave #certificates.attempted of the Gaussian models to branch and bound. It completed its proof in #of(certificates.proved, covered) with a structure that it covers, and no bound exceeded a deviance that the search had found.

== The approximation

The check takes one Newton step from the Laplace optimum, with the gradient of the accurately integrated deviance, and so predicts the distance between the two optima. For nested factors that gradient comes from quadrature, refined until
its measured error is small. For crossed factors it comes from expectation propagation, and from Monte Carlo integration if that leaves the outcome in doubt. These error estimates are calibrated, not proven.
Where the distance may exceed 0.2, convlab's default fit goes on to minimize the accurate deviance.

#let exact = read-result("exact_likelihood")
#let (default-fits, laplace-fits) = (exact.overall.fitters.default, exact.overall.fitters.laplace)
#let sample = exact.r_sample.fitters
#let format-fitter(label, fitter) = (
  label, count(fitter.fits), percent(fitter.at("share_within_0.3"), digits: 3), num(fitter.worst_distance), count(fitter.not_ok), count(fitter.ok_and_over_1),
)
#assert-claim(default-fits.ok_and_over_1 == 0 and laplace-fits.ok_and_over_1 == 0, "the verdict accepts no fit measured as over one standard error away.")
#assert-claim(sample.lme4.ok_and_over_1 > 0 and sample.glmmTMB.ok_and_over_1 > 0, "both packages are silent about some fits over one standard error away.")
#assert-claim(calc.abs(sample.laplace.at("share_within_0.3") - sample.glmmTMB.at("share_within_0.3")) < 0.05, "convlab's Laplace fit is as inaccurate as glmmTMB’s.")

The reference in @exact-errors is a separately written likelihood that integrates on a fine grid. Its #exact.by_design.len() designs were chosen to be hard, with rare events, clusters of one to three rows, and large variances.
They also guided the development of the method, on other seeds. The grid limits its crossed designs to small blocks or a factor with three levels, so large crossings are not tested here. convlab's Laplace fit is as inaccurate as glmmTMB’s, but its verdict says so: it accepted no fit that was measured as over one standard error away.
The reference could not measure #default-fits.unmeasured of the default fits, of which the verdict accepted #default-fits.ok_and_unmeasured. Another #default-fits.no_finite_maximum.fits data sets have no finite maximum and are left out; the verdict accepted #default-fits.no_finite_maximum.ok of those.

#let confirmed = read-result("audit").models.filter(model => (
  model.at("approximation_distance", default: none) != none and model.confirmation.at("quadrature_distance", default: none) != none
))
#let disagreement = calc.max(..confirmed.map(model => calc.abs(model.approximation_distance - model.confirmation.quadrature_distance)))
#assert-claim(disagreement < 0.1, "lme4's quadrature agrees with the measured Laplace error.")
On real data, lme4’s own quadrature applies to #confirmed.len() fits in the audit, and its distances agree with ours to within #num(disagreement) standard errors.

#build-table(
  [Distance from the optimum of the exact likelihood, in standard errors. A fit is flagged if its verdict fails or R gives a warning. The first four rows are the same data sets, a sample of those in the last. The check's own limit is 0.5, and flagged fits include good ones, which are not counted separately.],
  ([Fit], [Data sets], [Within 0.3], [Worst], [Flagged], [Over 1 away \ and not flagged]),
  (
    format-fitter([lme4], sample.lme4),
    format-fitter([glmmTMB], sample.glmmTMB),
    format-fitter([convlab, Laplace], sample.laplace),
    format-fitter([convlab, default], sample.default),
    (table.hline(stroke: 0.4pt),),
    format-fitter([convlab, default, all], default-fits),
  ),
) <exact-errors>

== The standard errors

The last check compares the reported standard errors of the fixed effects with those from the Hessian at the optimum, obtained from the exact gradient where there is one. It is needed because the distance bounds the change in an estimate, but says nothing of how its
standard error was computed, as the grouseticks example in @examples shows. It checks the arithmetic only, and not whether a Wald interval has its nominal coverage. Our evidence for it is limited to such examples: we have not measured its error rates.
