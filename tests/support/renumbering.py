def swap(machine, vendor, field):
    """Reloads the driver, after which the first two devices have each other's `field`, or places if that is None."""
    with machine.edit() as state:
        devices = state[vendor]["devices"]
        if field:
            devices[0][field], devices[1][field] = devices[1][field], devices[0][field]
        else:
            devices[:2] = devices[1], devices[0]
    machine.reload_driver(vendor)
