pergola_tests(lab pergola_lab)
