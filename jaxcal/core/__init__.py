"""What every estimate is made of: parameters, models, data, solutions and statuses."""
