# One image for the injector, the sidecar, the gateway and the console. From the repository's root:
#
#   docker build --file deploy/Dockerfile --tag veda:0.1.0 .

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target \
    cargo build --locked --release --bin veda && install --strip target/release/veda /veda

FROM debian:bookworm-slim
# `veda redirect` runs nft, which reads the protocol names in.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates nftables \
    && rm -rf /var/lib/apt/lists/* \
    && install --directory --owner 61337 --group 61337 --mode 700 /var/lib/veda
COPY --from=build /veda /usr/local/bin/veda
COPY LICENSE /usr/share/doc/veda/
ENV VEDA_HOME=/var/lib/veda
# A number, because the kubelet cannot check a name against runAsNonRoot.
USER 61337:61337
ENTRYPOINT ["veda"]
CMD ["--help"]
