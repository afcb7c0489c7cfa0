# The bound-only normal MLE in R. The likelihood factors into y given W, by lm, and x given y and W, by survreg.
# Usage: Rscript survreg_fit.R DATA.csv. Prints the seconds, then the coefficient of x.
library(survival)
data <- read.csv(commandArgs(trailingOnly = TRUE)[1], colClasses = "numeric")

began <- proc.time()[["elapsed"]]
outcome <- lm(y ~ . - x, data)
regressor <- survreg(Surv(x, x > 0, type = "left") ~ ., data, dist = "gaussian")
slope <- coef(regressor)[["y"]]
variance <- mean(residuals(outcome)^2)
beta <- slope * variance / (slope^2 * variance + regressor$scale^2)
cat(format(c(proc.time()[["elapsed"]] - began, beta), digits = 12), "\n")
