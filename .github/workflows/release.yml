# Pushing a tag such as v0.1.0 drafts a release with binaries, the Python wheel and checksums.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  binary:
    strategy:
      matrix:
        include:
          # An older Ubuntu, so that the binaries need no newer C library than servers have.
          - {runner: ubuntu-22.04, target: x86_64-unknown-linux-gnu}
          - {runner: ubuntu-22.04-arm, target: aarch64-unknown-linux-gnu}
          - {runner: macos-latest, target: aarch64-apple-darwin}
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95.0 --profile minimal --component llvm-tools && rustup default 1.95.0
      - run: scripts/build-dist
      - name: Check the version against the tag, and run events through it
        run: |
          test "$(target/dist/keylane --version)" = "keylane ${GITHUB_REF_NAME#v}"
          target/dist/keylane bench --events 10000
      - name: Pack
        run: |
          name="keylane-$GITHUB_REF_NAME-${{ matrix.target }}"
          mkdir "$name" dist
          cp -R target/dist/keylane README.md LICENSE-* deploy docs "$name"
          tar -czf "dist/$name.tar.gz" "$name"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: dist

  wheel:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: pipx run build --outdir dist clients/python
      - name: Check the version against the tag
        run: ls "dist/keylane-${GITHUB_REF_NAME#v}-py3-none-any.whl"
      - uses: actions/upload-artifact@v4
        with:
          name: python
          path: dist

  draft:
    needs: [binary, wheel]
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - working-directory: dist
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum keylane* > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --generate-notes ./*
