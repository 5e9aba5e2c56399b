"""Reading users' samples, batches and datasets, in the forms that other libraries give them."""
