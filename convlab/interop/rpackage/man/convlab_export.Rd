\name{convlab_export}
\alias{convlab_export}
\title{Write a fit to a file, to check it elsewhere}
\description{
  Writes a model's matrices and estimates as JSON, for the command \command{convlab check FILE}. The
  file holds the data. It needs no Python, but covers only the models whose likelihood convlab
  computes itself, and warns about any other.
}
\usage{
convlab_export(fit, file, size_estimated = !is.null(attr(fit, "nevals")))
}
\arguments{
  \item{fit}{A fit by \code{lmer}, \code{glmer}, \code{glmer.nb}, \code{glmmTMB} or \code{lme}.}
  \item{file}{The path to write.}
  \item{size_estimated}{Whether a \code{glmer} fit's negative binomial size was estimated, as
    \code{glmer.nb} does, or fixed in advance.}
}
\value{\code{file}, invisibly.}
\seealso{\code{\link{convlab_check}}}
\examples{
if (requireNamespace("nlme", quietly = TRUE)) {
  fit <- nlme::lme(distance ~ age, nlme::Orthodont, ~ 1 | Subject)
  convlab_export(fit, tempfile(fileext = ".json"))
}
}
