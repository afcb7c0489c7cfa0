# Prints one line of JSON for each answer. designs.py runs it in a folder that holds the samples.
suppressPackageStartupMessages({library(survey); library(survival)})

listed <- function(values) paste0("[", paste(sprintf("%.12g", values), collapse = ", "), "]")
answer <- function(name, estimates, errors, df = 0) {
  cat(sprintf('{"name": "%s", "terms": ["%s"], "estimates": %s, "errors": %s, "df": %s}\n', name,
              paste(names(estimates), collapse = '", "'), listed(estimates), listed(errors), listed(df)))
}
of_fit <- function(name, fit, df = 0) answer(name, coef(fit), sqrt(diag(vcov(fit))), df)
glm_of <- function(name, formula, design, ...) {
  of_fit(name, svyglm(formula, design, ..., control = list(epsilon = 1e-14, maxit = 50)), degf(design))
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
