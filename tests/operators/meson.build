operator_suites = files('copy.c', 'merge.c', 'step.c', 'write.c')
