# Writes survival.csv and survival_reference.json, in the working directory.
library(survival)
set.seed(1)
n <- 300
d <- data.frame(w = round(rnorm(n), 3), psu = rep(1:50, 6), wt = round(rlnorm(n, 0, 0.4), 2))
d$x <- round(0.5 * d$w + rnorm(n), 3)
event <- 400 * (rexp(n) / exp(0.7 * d$x - 0.4 * d$w))^(1 / 1.3)
end <- runif(n, 100, 1200)
d$time <- round(pmin(event, end), 2)
d$alive <- 1 * (event > end)
d$start <- round(d$time * runif(n, 0, 0.6), 2)
d$years <- ceiling(d$time / 365)
d$low <- ifelse(d$years > 1 | d$alive, ifelse(d$alive, d$time, 365 * (d$years - 1)), NA)
d$high <- ifelse(d$alive, NA, 365 * d$years)
write.csv(d, "survival.csv", row.names = FALSE, na = "")

weibull <- function(fit) {
  slopes <- cbind(-diag(3), coef(fit)) / fit$scale
  list(params = -coef(fit) / fit$scale, bse = sqrt(diag(slopes %*% vcov(fit) %*% t(slopes))), llf = fit$loglik[2])
}
cox <- function(fit) list(params = coef(fit), bse = sqrt(diag(vcov(fit))), llf = fit$loglik[2])
d$row <- 1:n
plain <- coxph(Surv(time, 1 - alive) ~ x + w, d, cluster = row)
fits <- list(
  weibull = weibull(survreg(Surv(time, 1 - alive) ~ x + w, d)),
  brackets = weibull(survreg(Surv(low, high, type = "interval2") ~ x + w, d)),
  cox = c(cox(plain), list(
    survival = summary(survfit(plain, d[1, ]), times = c(100, 400))$surv, residuals = residuals(plain)[1:20]
  )),
  ties = cox(coxph(Surv(years, 1 - alive) ~ x + w, d, cluster = row)),
  entry = cox(coxph(Surv(start, time, 1 - alive) ~ x + w, d, cluster = row)),
  design = cox(coxph(Surv(time, 1 - alive) ~ x + w, d, weights = wt, cluster = psu))
)
numbers <- function(v) sprintf(if (length(v) > 1) "[%s]" else "%s", paste(sprintf("%.12g", v), collapse = ", "))
object <- function(parts, each) paste0("{", paste0('"', names(parts), '": ', sapply(parts, each), collapse = ",\n "), "}")
writeLines(object(fits, function(fit) object(fit, numbers)), "survival_reference.json")
