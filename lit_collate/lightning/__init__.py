"""The data modules, the module and the callbacks for Lightning."""
