"""What nodes cost. `reading` turns files into a `model.PriceList`, and `tariffs` applies it."""
