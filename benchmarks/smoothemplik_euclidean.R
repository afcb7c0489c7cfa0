# Writes the Euclidean reference values in tests/data/euclidean_reference.json, from the repository's root.
suppressMessages(library(smoothemplik))
cases <- list(
  a_linear_iv_gaussian = list(csv = "a_linear_iv.csv", given = "x", bw = 0.15, kernel = "gaussian",
    rho = function(t, d) d$y - t[1] - t[2] * d$z, points = list(c(1, 1), c(1.2, 0.9), c(3, -2))),
  a_linear_iv_epanechnikov = list(csv = "a_linear_iv.csv", given = "x", bw = 0.2, kernel = "epanechnikov",
    rho = function(t, d) d$y - t[1] - t[2] * d$z, points = list(c(1, 1), c(1.2, 0.9), c(3, -2))),
  b_exp_mean = list(csv = "b_exp_mean.csv", given = c("x1", "x2"), bw = c(0.35, 0.6), kernel = "epanechnikov",
    rho = function(t, d) d$y - exp(t[1] + t[2] * d$x1 + t[3] * d$x2), points = list(c(0.2, 0.8, -0.5), c(1, 0, 0))),
  c_two_moments = list(csv = "c_two_moments.csv", given = "x", bw = 0.2, kernel = "gaussian",
    rho = function(t, d) { e <- d$y - t[1] - t[2] * d$x; cbind(e, e^2 - exp(t[3] + t[4] * d$x)) },
    points = list(c(1, 2, -1, 1), c(1.5, 1, 0, 0)))
)
numbers <- function(values) paste0("[", paste(sprintf("%.15g", values), collapse = ", "), "]")
lines <- sapply(names(cases), function(name) {
  case <- cases[[name]]
  data <- read.csv(file.path("tests/data", case$csv))
  w <- 1
  for (k in seq_along(case$given)) {
    u <- outer(data[[case$given[k]]], data[[case$given[k]]], "-") / case$bw[k]
    w <- w * if (case$kernel == "gaussian") exp(-u^2 / 2) else pmax(1 - u^2, 0)
  }
  w <- w / rowSums(w)
  value <- function(theta) smoothEmplik(case$rho, theta, data, sel.weights = w, type = "EuL", chunks = 1)
  sprintf('  "%s": {"points": [%s], "values": %s}', name, paste(sapply(case$points, numbers), collapse = ", "),
          numbers(sapply(case$points, value)))
})
made <- sprintf('  "produced_with": "smoothemplik %s, smoothEmplik(type = EuL)"', packageVersion("smoothemplik"))
writeLines(c("{", paste(c(made, lines), collapse = ",\n"), "}"), "tests/data/euclidean_reference.json")
