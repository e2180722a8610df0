# Prints the log-likelihood of the seizure fit, and the seconds that its bootstrap takes.
suppressMessages(library(flexmix))
arguments <- commandArgs(trailingOnly = TRUE)
days <- read.csv(arguments[1])
set.seed(1)
fit <- stepFlexmix(Seizures ~ Treatment * log(Day), data = days, k = 2, nrep = 20, verbose = FALSE,
                   model = FLXMRglm(family = "poisson", offset = log(days$Hours)))
spent <- system.time(
  boot(fit, R = as.integer(arguments[2]), sim = "parametric", initialize_solution = TRUE)
)
cat(logLik(fit), spent[["elapsed"]])
