# Each target builds the virtual environment that it needs.
# .python-version holds the newest Python for which nlopt has a wheel.
PYTHON ?= python$(shell cat .python-version)
SEED ?= 1

.PHONY: study test test-bounds lint bench bench-bayes results docs paper clean

study: .venv/installed
	.venv/bin/convlab study experiments/penicillin.toml --out results/penicillin

# Each process that a test starts saves a second if the package has bytecode.
test: .venv-dev/installed
	.venv-dev/bin/python -m compileall -q convlab
	OPENBLAS_NUM_THREADS=1 .venv-dev/bin/python -m pytest -n auto --maxprocesses 4 --dist loadfile \
		--no-loadscope-reorder

# The kernel tests with bounds checking: on stock numba, which untested versions of numba get, and at
# the same time on the trimmed pipeline, where a negative index is an error too.
BOUNDS_TEST = OPENBLAS_NUM_THREADS=1 NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=.venv-dev/bounds-cache \
	.venv-dev/bin/python -m pytest -q -p no:cacheprovider tests/linalg --ignore tests/linalg/test_jit.py
test-bounds: .venv-dev/installed
	$(BOUNDS_TEST) & trimmed=$$!; \
	CONVLAB_STOCK_NUMBA=1 $(BOUNDS_TEST); stock_status=$$?; \
	wait $$trimmed && exit $$stock_status

lint: .venv-dev/installed
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy
	.venv-dev/bin/lint-imports

# The manual as a site, in site/. A broken link or a malformed docstring is an error.
docs: .venv-docs/installed
	.venv-docs/bin/sphinx-build --conf-dir docs --fresh-env --fail-on-warning --quiet . site
	@echo "Open site/index.html."

paper: .venv-paper/installed
	.venv-paper/bin/python paper/build.py

# Every result that the paper and the manual quote, apart from timings. REFERENCE is a directory with the fits of 2014.
# The studies resume in results/, which must be removed once the numerical code has changed.
results: .venv-dev/installed
	@command -v Rscript > /dev/null || { echo "This needs Rscript, with lme4, glmmTMB, nlme, mmrm, ordinal, lmerTest, pbkrtest, DHARMa, jsonlite and processx, on the PATH."; exit 1; }
	.venv-dev/bin/python experiments/type_one_error.py
	.venv-dev/bin/python experiments/examples.py
	.venv-dev/bin/python experiments/other_software.py
	.venv-dev/bin/python experiments/verdicts/compare.py --workers -1
	.venv-dev/bin/python experiments/local_optima.py --workers -1
	.venv-dev/bin/python experiments/sbc.py
	.venv-dev/bin/python -m experiments.exact_likelihood --seed 7000 --workers -1
	.venv-dev/bin/python -m experiments.levels --workers -1
	.venv-dev/bin/python experiments/compare_level.py
	.venv-dev/bin/python experiments/bayes_coverage.py
	.venv-dev/bin/python experiments/newton_rule/run.py
	.venv-dev/bin/python experiments/lme4_noise/run.py
	.venv-dev/bin/python experiments/laplace_inference.py --workers -1
	.venv-dev/bin/python experiments/simplify_level.py
	.venv-dev/bin/python experiments/residual_checks.py
	.venv-dev/bin/python -m experiments.cluster_level
	.venv-dev/bin/python -m experiments.structures.mmrm_level
	.venv-dev/bin/python -m experiments.structures.prediction_coverage
	.venv-dev/bin/python -m experiments.structures.series_level
	cd experiments/results && rm -f external_fits.csv structured_terms.csv residual_covariances.csv
	.venv-dev/bin/python -m experiments.structures.terms
	.venv-dev/bin/python -m experiments.structures.residuals
	PATH="$(CURDIR)/.venv-dev/bin:$$PATH" Rscript experiments/audit/run.R
	PATH="$(CURDIR)/.venv-dev/bin:$$PATH" Rscript experiments/external_fits/run.R
ifdef REFERENCE
	.venv-dev/bin/python experiments/fits_2014.py "$(REFERENCE)"
else
	@echo "experiments/results/fits_2014* were left as they are. Give REFERENCE=directory to remake them."
endif

# Timings need a quiet machine. They also need Linux, and on the PATH an Rscript with lme4, glmmTMB,
# nlme, mmrm, ordinal, DHARMa, performance, jsonlite and processx.
bench: .venv/installed .venv-peers/installed
	.venv/bin/python -m experiments.speed --peers .venv-peers/bin/python --seed $(SEED)
	.venv/bin/python experiments/speed/model_checks.py

bench-bayes: .venv/installed .venv-bambi/installed
	.venv/bin/python experiments/speed/sampling.py .venv-bambi/bin/python

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --editable .
	touch $@

.venv-dev/installed: pyproject.toml
	$(PYTHON) -m venv .venv-dev
	.venv-dev/bin/python -m pip install --quiet --editable '.[dev]'
	touch $@

.venv-docs/installed: pyproject.toml
	$(PYTHON) -m venv .venv-docs
	.venv-docs/bin/python -m pip install --quiet --editable '.[docs]'
	touch $@

.venv-paper/installed: pyproject.toml
	$(PYTHON) -m venv .venv-paper
	.venv-paper/bin/python -m pip install --quiet --editable '.[paper]'
	touch $@

.venv-peers/installed: Makefile
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet glmm gpboost statsmodels pandas pyarrow
	touch $@

.venv-bambi/installed:
	$(PYTHON) -m venv .venv-bambi
	.venv-bambi/bin/python -m pip install --quiet bambi nutpie pyarrow
	touch $@

clean:
	rm -rf .venv .venv-* results site
