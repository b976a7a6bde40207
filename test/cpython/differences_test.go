//go:build cpython

package cpython

import (
	"path"
	"strings"
)

// difference is a kind of test that goes otherwise in a sandbox, on purpose. docs/compatibility.md sums them up.
type difference struct {
	// tests is a pattern for their names, and inside is part of what they say in the sandbox.
	tests, inside string
	reason        string
}

func (d difference) covers(name string, inside result) bool {
	matches, _ := path.Match(d.tests, name)
	return matches && strings.Contains(inside.detail, d.inside)
}

var differences = []difference{}
