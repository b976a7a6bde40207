version: "2"

run:
  build-tags: [netgo, osusergo, runc_nocriu, bench, umoci, cpython]
  allow-serial-runners: true

linters:
  default: none
  enable: [errcheck, govet, ineffassign, staticcheck, unused]
  exclusions:
    # Closing what was only read, removing a temporary file, and printing.
    presets: [std-error-handling]

formatters:
  enable: [gofmt]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
