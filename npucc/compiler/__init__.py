"""From the torch dialect to a plan. `driver.compile_to_plan` is the one way in."""
