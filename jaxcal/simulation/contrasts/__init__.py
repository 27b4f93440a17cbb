"""Each contrast's summaries and risk. `jaxcal.contrasts` exports them."""
