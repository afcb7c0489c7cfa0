# The calls in R that are nearest to the twelve models of first_answer.py. sel's stand-in is two stages of lm.
# Usage: Rscript first_answer.R DATA.csv. Prints their seconds, then those of a warm survreg on 5,000 rows.
library(survival)
data <- read.csv(commandArgs(trailingOnly = TRUE)[1])
with_controls <- function(text, count) as.formula(paste(text, "+", paste0("w", 0:(count + 2), collapse = " + ")))
exposure <- "Surv(log(a), a > 0.5, type = 'left') ~ y"
censored <- function(text, count, rows = data) summary(survreg(with_controls(text, count), rows, dist = "gaussian"))

twelve <- system.time({
  for (count in c(1, 2, 4)) censored(exposure, count)
  censored(paste(exposure, "+ factor(region)"), 5)
  censored(paste(exposure, "* w0"), 3)
  censored(paste(exposure, "+ log(b)"), 3)
  for (count in c(2, 5)) {
    summary(glm(with_controls("ill ~ log(a)", count), binomial, data, subset = a > 0.5))
    censored("Surv(top, top < 2) ~ 1", count)
    data$stage <- fitted(lm(with_controls("x ~ z", count), data))
    summary(lm(with_controls("gappy ~ stage", count), data))
  }
})[["elapsed"]]
some <- data[1:5000, ]
cat(twelve, min(replicate(9, system.time(censored(exposure, 1, some))[["elapsed"]])), "\n")
