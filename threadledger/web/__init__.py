"""The web pages. A view parses the request, calls the services, and renders their results with a template."""
