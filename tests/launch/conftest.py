from command_site import shared_site, site  # noqa: F401 - fixtures
