\name{convlab_restart}
\alias{convlab_restart}
\title{Refit a model from the optimum that a check found}
\description{
  Fits the same model to the same data, starting from the optimum in a verdict, and confirms that
  the new fit has the deviance that the verdict promised.
}
\usage{
convlab_restart(fit, verdict)
}
\arguments{
  \item{fit}{The fit that was checked. It is not changed.}
  \item{verdict}{The result of \code{convlab_check(fit)}.}
}
\details{
  The fit's call is not evaluated again, so the result is right after \code{lme4::refit}, or when
  the data have changed since. The exceptions are \code{gls} and \code{nlme}, which do not keep
  their data. The optimizer's settings are replaced, and the new fit keeps the original call.

  It is an error if the verdict is for another fit, or if the promised deviance is not reached.
}
\value{A fit of the same class as \code{fit}.}
\seealso{\code{\link{convlab_check}}}
\examples{
if (nzchar(Sys.which("convlab")) && requireNamespace("nlme", quietly = TRUE)) {
  control <- list(msMaxIter = 1, niterEM = 0, returnObject = TRUE)
  fit <- suppressWarnings(nlme::lme(distance ~ age, nlme::Orthodont, control = control))
  verdict <- convlab_check(fit)
  if (!verdict$ok) fit <- convlab_restart(fit, verdict)
}
}
