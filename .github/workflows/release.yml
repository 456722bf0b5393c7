# Builds veda for Linux and macOS. A tag such as v0.1.0 also drafts a release, for a person to publish.
# This workflow is linted, but has not been run.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        # A Linux binary needs a glibc at least as new as its builder's.
        include:
          - { runner: ubuntu-22.04, target: x86_64-unknown-linux-gnu }
          - { runner: ubuntu-22.04-arm, target: aarch64-unknown-linux-gnu }
          - { runner: macos-15-intel, target: x86_64-apple-darwin }
          - { runner: macos-15, target: aarch64-apple-darwin }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - name: Install the oldest supported Rust
        run: |
          rust=$(sed -n 's/^rust-version = "\(.*\)"$/\1/p' Cargo.toml)
          rustup toolchain install "$rust" --profile minimal --target "$TARGET"
          rustup default "$rust"

      - name: Build
        run: |
          cargo build --locked --release --target "$TARGET"
          echo "$PWD/target/$TARGET/release" >>"$GITHUB_PATH"

      - name: Check that the tag is the version
        if: github.ref_type == 'tag'
        run: test "$(veda --version)" = "veda ${GITHUB_REF_NAME#v}"

      - name: Run the demo
        working-directory: ${{ runner.temp }}
        run: veda demo

      - name: Pack
        run: |
          name=$(veda --version | tr ' ' -)-$TARGET
          mkdir -p "$name"/{completions,licenses,man} dist
          cp -R "$(command -v veda)" LICENSE README.md docs "$name"
          mkdir "$name/.github"
          cp .github/*.md "$name/.github"
          veda man --to "$name/man"
          veda completions bash >"$name/completions/veda.bash"
          veda completions fish >"$name/completions/veda.fish"
          veda completions zsh >"$name/completions/_veda"
          cargo vendor --locked --quiet --versioned-dirs vendor
          (cd vendor && find . -type f \( -iname 'licen[cs]e*' -o -iname 'copying*' -o -iname 'notice*' \) |
            tar -cf - -T -) | tar -xf - -C "$name/licenses"
          tar -czf "dist/$name.tar.gz" "$name"

      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: dist/*
          if-no-files-found: error

  draft:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          merge-multiple: true

      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum veda-*.tar.gz >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes veda-*.tar.gz SHA256SUMS
