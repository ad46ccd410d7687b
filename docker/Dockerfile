# The daemon and the dashboard, without PyTorch. Build from the repository's root:
#   docker build -f docker/Dockerfile -t stepwatch .
FROM python:3.11-slim

WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY monitor monitor
COPY dashboard dashboard
RUN python -m pip install --no-cache-dir .

# A new named volume takes its owner and mode from the folder that it covers.
RUN useradd --uid 10001 --no-create-home --home-dir /tmp stepwatch && install -d -o stepwatch -m 700 /data
USER 10001
WORKDIR /tmp
ENV STEPWATCH_HOME=/data

EXPOSE 8765 8501
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8765); c.request('GET', '/healthz'); raise SystemExit(c.getresponse().status != 200)"]
CMD ["stepwatch", "daemon", "--host", "0.0.0.0", "--port", "8765"]
