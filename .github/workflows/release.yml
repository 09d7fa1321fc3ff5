# Pushing a tag such as v0.2.0 drafts a release with binaries, wheels, the npm package and checksums.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  server:
    strategy:
      matrix:
        include:
          # In these containers, the binaries need only glibc 2.28, whatever the runner has.
          - runner: ubuntu-24.04
            container: quay.io/pypa/manylinux_2_28_x86_64
            python: python3.13
            target: x86_64-unknown-linux-gnu
          - runner: ubuntu-24.04-arm
            container: quay.io/pypa/manylinux_2_28_aarch64
            python: python3.13
            target: aarch64-unknown-linux-gnu
          - runner: macos-26
            python: python3
            target: aarch64-apple-darwin
    runs-on: ${{ matrix.runner }}
    container: ${{ matrix.container }}
    steps:
      - uses: actions/checkout@v6
      - name: Install rustup
        if: matrix.container
        run: |
          curl --proto '=https' -sSf https://sh.rustup.rs | sh -s -- -y --default-toolchain none
          echo "$HOME/.cargo/bin" >> "$GITHUB_PATH"
      - run: rustup toolchain install 1.95.0 --profile minimal --component llvm-tools && rustup default 1.95.0
      - run: scripts/build-dist
      - name: Pack the binary
        run: |
          name="keylane-$GITHUB_REF_NAME-${{ matrix.target }}"
          mkdir "$name" dist
          cp -R target/dist/keylane README.md LICENSE-* deploy docs "$name"
          tar -czf "dist/$name.tar.gz" "$name"
      - name: Pack the wheel
        env:
          PYTHON: ${{ matrix.python }}
        run: scripts/build-wheel target/dist/keylane dist --compatibility manylinux_2_28
      - name: Install the wheel, check its version against the tag, and run events through it
        run: |
          ${{ matrix.python }} -m venv target/installed
          target/installed/bin/pip install dist/*.whl './clients/python[server]'
          test "$(target/installed/bin/keylane --version)" = "keylane ${GITHUB_REF_NAME#v}"
          target/installed/bin/keylane bench --events 10000
          target/installed/bin/python -c 'import keylane.testing; keylane.testing.Server().close()'
      - uses: actions/upload-artifact@v7
        with:
          name: ${{ matrix.target }}
          path: dist

  sdks:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-node@v6
        with:
          node-version: 24
          package-manager-cache: false
      - run: pipx run build --outdir dist clients/python
      - run: npm ci && npm pack --pack-destination ../../dist
        working-directory: clients/typescript
      - name: Check the versions against the tag
        run: ls "dist/keylane-${GITHUB_REF_NAME#v}-py3-none-any.whl" "dist/keylane-${GITHUB_REF_NAME#v}.tgz"
      - uses: actions/upload-artifact@v7
        with:
          name: sdks
          path: dist

  draft:
    needs: [server, sdks]
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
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
