# The slides' discrete design in smoothemplik: both estimators with 95% profile intervals for the slope.
# The estimate has a closed form, and the objective takes one solve a cell.
# Usage: Rscript smoothemplik_cells.R DATA.csv. Prints the seconds a replication, then the first one's results.
suppressMessages(library(smoothemplik))
samples <- read.csv(commandArgs(trailingOnly = TRUE)[1])

estimate <- function(y, one, z, x) {
  cells <- split(seq_along(x), x)
  loss <- function(a, b) -sum(vapply(cells, function(i) max(EL0(y[i] - a * one[i] - b * z[i])$logelr, -1e6), 0))
  instruments <- cbind(1, x)
  inverse <- solve(crossprod(instruments, cbind(one, z)))
  best <- as.vector(inverse %*% crossprod(instruments, y))
  cov <- inverse %*% crossprod(instruments * (y - best[1] * one - best[2] * z)) %*% t(inverse)
  excess <- function(b) {
    centre <- best[1] + cov[1, 2] / cov[2, 2] * (b - best[2])
    2 * optimize(loss, centre + c(-0.3, 0.3), b = b, tol = 1e-4)$objective - qchisq(0.95, 1)
  }
  reach <- 3 * sqrt(cov[2, 2])
  c(best[2], uniroot(excess, best[2] - c(reach, 0), extendInt = "downX", tol = 1e-4)$root,
    uniroot(excess, best[2] + c(0, reach), extendInt = "upX", tol = 1e-4)$root)
}

both <- function(data) {
  seen <- !is.na(data$y)
  chance <- ave(seen, data$x, FUN = mean)
  transformed <- function(g) {
    g <- ifelse(seen, g, 0)
    mu <- ave(g, data$x, data$z) / ave(1 * seen, data$x, data$z)
    mu + seen * (g - mu) / chance
  }
  c(estimate(transformed(data$y), rep(1, nrow(data)), data$z, data$x),
    with(data[seen, ], estimate(y, rep(1, sum(seen)), z, x)))
}

parts <- split(samples, samples$replication)
began <- proc.time()[["elapsed"]]
results <- lapply(parts, both)
cat(format(c((proc.time()[["elapsed"]] - began) / length(parts), results[[1]]), digits = 8), "\n")
