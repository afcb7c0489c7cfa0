# Fits y = a + b z by SEL with smoothemplik, at its fastest: sparse weights and an analytic gradient.
# Usage: Rscript smoothemplik_fit.R DATA.csv BANDWIDTH fit|profile. Prints the seconds, then the results.
suppressMessages(library(smoothemplik))
arguments <- commandArgs(trailingOnly = TRUE)
data <- read.csv(arguments[1])
n <- nrow(data)
regressors <- cbind(1, data$z)

began <- proc.time()[["elapsed"]]
w <- kernelWeights(data$x, bw = as.numeric(arguments[2]), kernel = "epanechnikov", sparse = TRUE)
pairs <- Matrix::summary(w / Matrix::rowSums(w))
neighbours <- Map(function(idx, ct) list(idx = idx, ct = ct), split(pairs$j, pairs$i), split(pairs$x, pairs$i))
residual <- function(theta, data) as.vector(data$y - regressors %*% theta)

# One evaluation serves the value and the gradient, which the envelope theorem gives.
last <- list()
evaluate <- function(theta) {
  if (!identical(theta, last$theta)) {
    value <- smoothEmplik(residual, theta, data, sel.weights = neighbours, chunks = 1, type = "EL0",
                          attach.attributes = "lam")
    lambda <- attr(value, "lam")[pairs$i]
    pull <- rowsum(pairs$x * lambda / (1 + lambda * residual(theta, data)[pairs$j]), pairs$j)
    last <<- list(theta = theta, loss = -as.numeric(value), gradient = -as.vector(crossprod(regressors, pull)))
  }
  last
}
minimise <- function(start, embed = identity, free = 1:2) {
  optim(start, function(t) evaluate(embed(t))$loss, function(t) evaluate(embed(t))$gradient[free],
        method = "BFGS", control = list(fnscale = n, reltol = 1e-10))
}

instruments <- cbind(1, data$x)
best <- minimise(as.vector(solve(crossprod(instruments, regressors), crossprod(instruments, data$y))))
result <- best$par

if (arguments[3] == "profile") {
  began <- proc.time()[["elapsed"]]
  excess <- function(slope) {
    start <- best$par[1] - (slope - best$par[2]) * mean(data$z)
    2 * (minimise(start, function(t) c(t, slope), 1)$value - best$value) - qchisq(0.95, 1)
  }
  reach <- 4 * sd(residual(best$par, data)) * sd(data$x) / abs(cov(data$x, data$z)) / sqrt(n)
  result <- c(uniroot(excess, best$par[2] - c(reach, 0), tol = 1e-6)$root,
              uniroot(excess, best$par[2] + c(0, reach), tol = 1e-6)$root)
}
cat(format(c(proc.time()[["elapsed"]] - began, result), digits = 12), "\n")
