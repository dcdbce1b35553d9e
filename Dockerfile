FROM python:3.14.8-slim-trixie AS build
COPY pyproject.toml README.md LICENSE deploy/constraints.txt /src/
COPY threadledger /src/threadledger
RUN python -m venv /opt/threadledger \
 && /opt/threadledger/bin/pip install --no-cache-dir --constraint /src/constraints.txt /src

FROM python:3.14.8-slim-trixie
COPY --from=build /opt/threadledger /opt/threadledger
COPY deploy/start.py deploy/make_secrets.py deploy/clickhouse-users.xml deploy/readers.sql /opt/threadledger/deploy/
# A new volume inherits the owner of the directory on which it is first mounted.
RUN useradd --uid 10001 --user-group --no-create-home threadledger \
 && install -d -o threadledger -g threadledger -m 700 /var/lib/threadledger /var/lib/threadledger-state \
 && install -d -o threadledger -g threadledger /secrets/clickhouse /secrets/grafana /secrets/threadledger
USER 10001:10001
ENV PATH=/opt/threadledger/bin:$PATH \
    THREADLEDGER_DATA_DIR=/var/lib/threadledger \
    THREADLEDGER_HOST=0.0.0.0 \
    XDG_STATE_HOME=/var/lib/threadledger-state
VOLUME /var/lib/threadledger
EXPOSE 4317 4318
HEALTHCHECK --interval=15s --timeout=5s --start-period=120s \
  CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 4318); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["python", "/opt/threadledger/deploy/start.py"]
CMD ["serve"]
