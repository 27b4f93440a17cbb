"""How the observations were collected: their weights, their censoring and their dependence."""
