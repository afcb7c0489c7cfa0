# Prints the seconds that mice takes for so many copies and sweeps of a CSV file. Its default method is used.
arguments <- commandArgs(trailingOnly = TRUE)
data <- read.csv(arguments[1])
suppressMessages(library(mice))
run <- function() mice(data, m = as.integer(arguments[2]), maxit = as.integer(arguments[3]), printFlag = FALSE)
cat(system.time(run())[["elapsed"]])
