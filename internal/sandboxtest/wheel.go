package sandboxtest

import (
	"archive/zip"
	"bytes"
	"io"
	"maps"
)

// Wheel returns a Python package of these files. They may replace its metadata.
func Wheel(name, version string, files map[string]string) []byte {
	info := name + "-" + version + ".dist-info/"
	all := map[string]string{
		info + "METADATA": "Metadata-Version: 2.1\nName: " + name + "\nVersion: " + version + "\n",
		info + "WHEEL":    "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
		info + "RECORD":   "",
	}
	maps.Copy(all, files)
	var data bytes.Buffer // which takes every write
	archive := zip.NewWriter(&data)
	for path, text := range all {
		file, _ := archive.Create(path)
		_, _ = io.WriteString(file, text)
	}
	_ = archive.Close()
	return data.Bytes()
}
