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

var differences = []difference{
	{"test_mmap.LargeMmapTests.*", "largefile", "no file may be longer than disk_limit, even a sparse one"},
	{"test_resource.ResourceTest.test_fsize_ismax", "RLIM_INFINITY", "RLIMIT_FSIZE is disk_limit"},
	{"test_os.CPUCountTests.test_process_cpu_count_affinity", "affinity1 - 1", "the count of cores follows cpus, not the affinity"},
}
