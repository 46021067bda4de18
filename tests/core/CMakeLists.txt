pergola_tests(core pergola_core)
