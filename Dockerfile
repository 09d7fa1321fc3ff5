# Any Rust image will do for the build, if the runtime's C library is at least as new as its own.
ARG BUILD_IMAGE=rust:1.95-bookworm
ARG RUNTIME_IMAGE=debian:bookworm-slim

FROM ${BUILD_IMAGE} AS build
WORKDIR /src
COPY . .
RUN cargo build --profile dist --locked && mkdir /data

FROM ${RUNTIME_IMAGE}
COPY --from=build /src/target/dist/keylane /usr/local/bin/keylane
COPY --from=build --chown=10001:10001 /data /data
USER 10001:10001
# The server still refuses to start until it is given TLS and tokens, or --insecure.
ENV KEYLANE_SERVE_DATA=/data \
    KEYLANE_SERVE_LISTEN=0.0.0.0:7420 \
    KEYLANE_SERVE_HTTP=0.0.0.0:9420
EXPOSE 7420 9420
HEALTHCHECK --interval=5s --timeout=4s --start-period=60s CMD ["keylane", "health"]
ENTRYPOINT ["keylane"]
CMD ["serve"]
