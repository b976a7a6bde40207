package doctor

import (
	"fmt"
	"io"
	"strings"
)

type status string

const (
	passed  status = "ok"
	warned  status = "warn" // sandboxes run, but not all of their features or protections
	failed  status = "FAIL"
	skipped status = "skip"
)

// report prints each finding as it is made, so that a check that hangs can be told.
type report struct {
	w        io.Writer
	failures int
	warnings int
}

func (r *report) add(s status, check, detail string) {
	switch s {
	case failed:
		r.failures++
	case warned:
		r.warnings++
	case passed, skipped:
	}
	fmt.Fprintf(r.w, "%-4s  %-16s %s\n", s, check, strings.ReplaceAll(detail, "\n", "; "))
}

// fix prints what to do about the last finding.
func (r *report) fix(text string) {
	fmt.Fprintf(r.w, "      fix: %s\n", text)
}

// skip lists the checks that cannot be made without what is missing.
func (r *report) skip(missing string, checks ...string) {
	for _, check := range checks {
		r.add(skipped, check, "needs "+missing)
	}
}
