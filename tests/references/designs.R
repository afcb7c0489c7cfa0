# Prints one line of JSON for each answer. designs.py runs it in a folder that holds the samples.
suppressPackageStartupMessages({library(survey); library(survival)})

listed <- function(values) paste0("[", paste(sprintf("%.12g", values), collapse = ", "), "]")
answer <- function(name, estimates, errors, df = 0) {
  cat(sprintf('{"name": "%s", "terms": ["%s"], "estimates": %s, "errors": %s, "df": %s}\n', name,
              paste(names(estimates), collapse = '", "'), listed(estimates), listed(errors), listed(df)))
}
of_fit <- function(name, fit, df = 0) answer(name, coef(fit), sqrt(diag(vcov(fit))), df)
glm_of <- function(name, formula, design, family = gaussian()) {
  # svyglm evaluates its own call again, so the family goes in as a value.
  of_fit(name, do.call(svyglm, list(formula, design, family = family, control = list(epsilon = 1e-14, maxit = 50))), degf(design))
}

sample <- read.csv("survey.csv")
nested <- svydesign(~psu, strata = ~stratum, weights = ~wt, data = sample, nest = TRUE)
glm_of("domain", y ~ x + w, subset(nested, area > 0 & age >= 40 & x > 0))
glm_of("domain, logit", sick ~ x + w, subset(nested, area > 0 & age >= 40 & x > 0), family = quasibinomial())
glm_of("domain, strata only", y ~ x + w, subset(svydesign(~1, strata = ~stratum, weights = ~wt, data = sample), age >= 70))
glm_of("domain, clusters only", y ~ x + w, subset(svydesign(~unit, weights = ~wt, data = sample), area == 0))

imputed <- read.csv("imputed.csv")
copies <- mice::as.mira(lapply(split(imputed, imputed$copy), function(copy) lm(y ~ x + w, copy)))
pooled <- mice::pool(copies)$pooled
answer("pooled", setNames(pooled$estimate, pooled$term), sqrt(pooled$t), c(pooled$df, pooled$fmi))
joint <- mitml::testConstraints(copies$analyses, constraints = c("x - 0.6", "w + 0.3"))$test
answer("pooled, joint test", c(F = joint[, "F.value"]), joint[, "P(>F)"])

suppressPackageStartupMessages(library(fixest))
setFixest_notes(FALSE)
panel <- read.csv("panel.csv")
seen <- subset(panel, x < 1)
fixest_of <- function(name, fit) of_fit(name, fit, c(degrees_freedom(fit, "t"), nobs(fit)))
within <- function(formula, data, ...) feols(formula, data, fixef.tol = 1e-11, ...)
counts <- function(formula, family, data, ...) feglm(formula, data, family, fixef.tol = 1e-11, glm.tol = 3e-13, ...)
fixest_of("effects", within(y ~ x + w | person + year, seen, vcov = ~person))
fixest_of("effects, HC1", within(y ~ x + w | person + year, seen, vcov = "hetero"))
fixest_of("effects, hessian", within(y ~ x + w | person + year, seen, vcov = "iid"))
fixest_of("effects, two ways", within(y ~ x + w | person + year, seen, vcov = ~person + firm, weights = ~wt))
fixest_of("effects, not nested", within(y ~ x + w | person + year, seen, vcov = ~firm))
fixest_of("three effects", within(y ~ x * w | person + firm + year, seen, vcov = ~person, weights = ~wt))
fixest_of("interacted effects", within(y ~ x + w | person + firm^year, seen, vcov = ~person))
fixest_of("large groups", within(y ~ x + w | year, seen, vcov = "hetero"))
fixest_of("effects, naive", within(y ~ x + w | person + year, transform(panel, x = pmin(x, 1)), vcov = ~person))
fixest_of("effects, 2sls", within(r ~ w | person + year | q ~ z, panel, vcov = ~person, weights = ~wt))
fixest_of("effects, poisson", counts(count ~ x + w | person + year, "poisson", seen, offset = ~log(years), vcov = ~person))
fixest_of("large groups, probit", counts(sick ~ x + w | firm + year, binomial("probit"), seen, vcov = ~firm))

exact <- coxph.control(eps = 1e-13, toler.chol = 1e-14)
matched <- clogit(sick ~ x + w + factor(year) + strata(person), seen, control = exact)
answer("conditional logit", coef(matched)[1:2], sqrt(diag(vcov(matched)))[1:2], matched$loglik[2])
of_fit("conditional logit, large groups", clogit(sick ~ x + w + offset(z / 2) + strata(year), panel, control = exact))
glm_of("offset", count ~ x + w + offset(log(years)), subset(nested, x > 0), family = quasipoisson())

replicated <- function(prefix, type, mse = TRUE, ...) {
  pattern <- paste0("^", prefix, "[0-9]+$")
  svrepdesign(data = sample, weights = ~wt, repweights = pattern, type = type, mse = mse, ...)
}
designs <- list(
  brr = replicated("brr", "BRR"),
  fay = replicated("fay", "Fay", rho = 0.3),
  jk = replicated("jk", "JK1", scale = 23 / 24),
  jkn = replicated("jkn", "JKn", scale = 1, rscales = rep(0.5, 24)),
  sdr = replicated("sdr", "successive-difference"),
  boot = replicated("boot", "bootstrap", mse = FALSE)
)
for (kind in names(designs)) {
  glm_of(kind, y ~ x + w, subset(designs[[kind]], x > 0 & age >= 40))
  glm_of(paste0(kind, ", logit"), sick ~ x + w, subset(designs[[kind]], x > 0), family = quasibinomial())
}
