"""An HTTP client that acts as a browser without JavaScript: it stores cookies, follows redirects and submits forms."""

import html
import re
import ssl

import httpx

_EMPTY_TLS_CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # avoids loading the system's certificates for each client


def extract_text(response):
    """Return the text of the page, without markup and with normalized whitespace."""
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", response.text)).split())


def extract_hidden_fields(response):
    fields = re.findall('<input type="hidden" name="([^"]*)" value="([^"]*)"', response.text)
    return {name: html.unescape(value) for name, value in fields}


class PageClient(httpx.Client):
    def __init__(self, url, key=None):
        options = {"follow_redirects": True, "trust_env": False, "timeout": 60, "verify": _EMPTY_TLS_CONTEXT}
        super().__init__(base_url=url, headers={"Accept": "text/html"}, **options)
        if key:
            assert self.submit_form("/sign-in", key=key).status_code == 200

    def submit_form(self, path, action=None, **fields):
        return self.post(action or path, data=extract_hidden_fields(self.get(path)) | fields)

    def get_text(self, path, **params):
        response = self.get(path, params=params or None)
        assert response.status_code == 200, extract_text(response)
        return extract_text(response)

    @property
    def subject(self):
        """The subject that the server authenticates this client as, or None."""
        return self.get("/api/v1/whoami").json().get("subject")
